"""A program that runs tasks in one reused executor.

Its first argument is a multiprocessing start method, or "loky" for joblib. With no second argument,
it runs 8 tasks. With one, it records 5 tasks to the trace `first`, and 7 to `second`, and runs
others outside both recordings.
"""

EXECUTOR_PROGRAM = """
    import multiprocessing, sys, kprof
    from concurrent.futures import ProcessPoolExecutor

    def work(_):
        kprof.fence("f")

    def phases(run):
        run(3)
        if sys.argv[2:]:
            with kprof.record("first", auto=False):
                run(5)
            run(100)
            with kprof.record("second", auto=False, local_dir="disk"):
                run(7)
        else:
            run(5)

    if __name__ == "__main__" and sys.argv[1] == "loky":
        from joblib import Parallel, delayed
        phases(lambda count: Parallel(2)(delayed(work)(i) for i in range(count)))
    elif __name__ == "__main__":
        with ProcessPoolExecutor(2, multiprocessing.get_context(sys.argv[1])) as pool:
            phases(lambda count: list(pool.map(work, range(count))))
"""
