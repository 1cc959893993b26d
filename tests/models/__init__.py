"""Models made with each framework's ordinary API, and workers that stay up from one test to the next."""

from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from unittest.mock import patch

from dropbench.execution.job import Host, Job
from dropbench.messages import pack, unpack
from dropbench.porting import commands
from dropbench.porting.workers import Workers
from dropbench.worker import load_adapter

HOSTS = {}
DEFAULTS = {}
ONE_AT_A_TIME = Lock()


def _run_job(framework, key, message):
    host = HOSTS.setdefault(key, Host(load_adapter(framework, None)))
    for old in list(HOSTS)[:-2]:
        del HOSTS[old]
    return pack({"result": Job.from_message(unpack(message)).run(host)})


@contextmanager
def warm(inside):
    """Within the block, `port` and `compare` use the processes of the `inside` fixture, and start none."""

    class Warm(Workers):
        def begin(self, sources):
            pass

        def versions(self, sources):
            return {source.framework: {} for source in sources}

        def defaults(self, source):
            if source.framework not in DEFAULTS:
                DEFAULTS[source.framework] = super().defaults(source)
            return DEFAULTS[source.framework]

        def in_worker(self, source, job):
            framework = self.framework(source).target
            with ONE_AT_A_TIME:
                answer = inside(framework, _run_job, framework, source.key, pack(job.as_message()))
            return job.read_outcome(unpack(answer)["result"])

    with patch.object(commands, "Workers", Warm):
        yield


def random_source(framework, seed):
    """A file that builds that framework's random model, as file.py:name."""
    path = Path(f"random_{framework}.py")
    path.write_text(
        f"import {framework}\nfrom models.in_{framework} import random_model\n\n\n"
        "def load(seed):\n    return random_model(seed)[0]\n"
    )
    return f"{path}:load({seed})"


def random_shapes(framework, seed):
    """Call it inside that framework's process."""
    return __import__(f"models.in_{framework}", fromlist=["random_model"]).random_model(seed)[1]


def unproven(results):
    """The cause of each check that failed or was skipped."""
    checks = results.checks
    return {each.check: each.cause for each in checks[checks.status.isin(["fail", "skipped"])].itertuples()}


def save_checkpoint(folder):
    """A small MXNet model as Module saves it, for rows of 12 values. Call it inside MXNet's process."""
    import mxnet as mx

    x = mx.sym.FullyConnected(mx.sym.Flatten(mx.sym.var("data")), num_hidden=16, name="hidden")
    x = mx.sym.Dropout(mx.sym.Activation(mx.sym.BatchNorm(x, name="norm"), act_type="relu"), p=0.2)
    module = mx.mod.Module(mx.sym.SoftmaxOutput(mx.sym.FullyConnected(x, num_hidden=3), name="softmax"))
    module.bind([("data", (1, 12))], [("softmax_label", (1,))])
    mx.random.seed(0)
    module.init_params(mx.init.Xavier())
    module.save_checkpoint(str(folder / "net"), 3)
