"""From a network and its recorded steps to findings. It knows no adapter, worker or file."""
