"""Each framework's parts, called with as few arguments as they allow. `dropbench.probes` measures what they do."""
