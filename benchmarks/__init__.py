"""kprof beside its peers. Run `make bench`, on a machine that is doing nothing else."""
