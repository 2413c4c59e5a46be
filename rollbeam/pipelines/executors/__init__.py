"""Three ways to run a job: in processes on this machine, as one Beam graph, and that graph on Dask."""
