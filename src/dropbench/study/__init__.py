"""What is studied: experiments, their data, splits and batches, and the statistics of their scores."""
