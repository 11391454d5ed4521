"""Reading a run's files in one process, on several cores or on a Dask cluster."""
