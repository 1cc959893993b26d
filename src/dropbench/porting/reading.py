"""Reading one model or two, with the shapes of their inputs settled."""

from dropbench.errors import UsageError
from dropbench.network import Shape
from dropbench.porting.differences import paired
from dropbench.porting.jobs import Read
from dropbench.porting.memory import release_after
from dropbench.porting.pairing import Pairing, Side, other_layouts
from dropbench.porting.sources import Source
from dropbench.porting.workers import Workers

Shapes = list[Shape]  # one for each input


class NoShape(UsageError):
    pass


def shapes_of(side: Side) -> Shapes:
    return [slot.shape for slot in side.network.inputs]


def read(workers: Workers, source: Source, shapes: Shapes | None) -> Side:
    reading = workers.run(source, Read(source=source, shapes=shapes))
    if reading.network is None:
        raise NoShape(f"{source.label}: {reading.needs_shape}")
    release_after(reading.network)
    return Side(source.label, reading.network, reading.trains, source.framework)


def read_first(workers: Workers, source: Source, options: list[Shapes | None]) -> Side:
    """With the first of `options` that the model takes. None lets it state its shapes, or work them out."""
    errors = []
    for shapes in options:
        try:
            return read(workers, source, shapes)
        except UsageError as error:
            errors.append(error)
    raise errors[0]


def read_alone(workers: Workers, source: Source, given: Shapes | None, of_data: list[Shapes]) -> Side:
    """A stated shape comes before that of the user's data, which may well be flat, and a worked-out one after it."""
    if given is not None:
        return read(workers, source, given)
    try:
        side = read(workers, source, None)
    except NoShape:
        if not of_data:
            raise
        return read_first(workers, source, [*of_data])
    if side.network.states_shapes or not of_data or shapes_of(side) == of_data[0]:
        return side
    return read_first(workers, source, [*of_data, None])


def in_either_layout(shapes: Shapes) -> list[Shapes]:
    """The shapes as they are, and with the channels of images at the other end."""
    options = [shapes]
    for choice in (0, -1):
        options.append([other_layouts(shape)[choice] if len(shape) > 1 else shape for shape in shapes])
    return [list(each) for each in dict.fromkeys(map(tuple, options))]


def read_pair(workers: Workers, sources: list[Source], given: Shapes | None, of_data: list[Shapes]) -> Pairing:
    """A model that does not state its input is tried on the other's, in each layout."""

    def attempt(source: Source) -> Side | NoShape:
        try:
            if given is not None:
                return read_first(workers, source, [*in_either_layout(given)])
            return read_alone(workers, source, None, [each for shapes in of_data for each in in_either_layout(shapes)])
        except NoShape as error:
            return error

    def certainty(number: int) -> tuple[bool, bool, int]:
        side = sides[number]
        if isinstance(side, NoShape):
            return False, False, 0
        return True, side.network.states_shapes, sum(map(len, shapes_of(side)))

    sides = workers.both(sources[1], lambda: attempt(sources[0]), lambda: attempt(sources[1]))
    leads = max((0, 1), key=certainty)
    leader, follower, source = sides[leads], sides[1 - leads], sources[1 - leads]
    if isinstance(leader, NoShape):
        raise leader

    def with_leader(side: Side) -> Pairing:
        return paired(side, leader) if leads else paired(leader, side)

    if isinstance(follower, Side) and follower.network.states_shapes:
        return with_leader(follower)
    found: list[tuple[Pairing, Shapes]] = []
    for number, shapes in enumerate(in_either_layout(shapes_of(leader))):
        try:
            if number == 0 and isinstance(follower, Side) and shapes == shapes_of(follower):
                side = follower  # which is still the latest reading
            else:
                side = read(workers, source, shapes)
        except UsageError:
            continue
        found.append((with_leader(side), shapes))
        if not found[-1][0].differences:
            return found[-1][0]
    if not found:
        if isinstance(follower, NoShape):
            raise follower
        found = [(with_leader(follower), shapes_of(follower))]
    pairing, shapes = min(found, key=lambda each: len(each[0].differences))
    read(workers, source, shapes)  # the jobs that follow are about the latest reading
    return pairing
