"""One module for each framework. They mirror one another, and each opens with its framework's quirks."""
