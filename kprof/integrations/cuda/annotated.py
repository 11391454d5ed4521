"""Supports `@kprof.kernel` and `@kprof.region` as decorators above `@cuda.jit`.

The proxies can be pickled, so this module and their names must not change.
"""

from typing import Any

from kprof.core.annotations import Annotation
from kprof.core.backend import engine
from kprof.core.proxy import Proxy
from kprof.integrations.cuda import adapter, hooks, launches, state, streams
from kprof.integrations.cuda.state import thread
from kprof.tracefile import layout as fmt


def wrap(span: Annotation, target: Any) -> Any:
    """Return a proxy that annotates `target`, or None if `target` is not from numba.cuda."""
    kind = adapter.kind_of(target)
    if kind == "kernel":
        return KernelProxy(span, target)
    return LaunchProxy(span, target) if kind or type(target) is LaunchProxy else None


class KernelProxy(Proxy):
    """An annotated kernel. Each way of configuring a launch returns a `LaunchProxy`.

    It reports the kernel's own class as `__class__`, so that other kernels can call it as a device
    function. Such a call has no span.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.__wrapped__.__class__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return LaunchProxy(self._kprof_span, self.__wrapped__[key])

    def configure(self, *args: Any, **kwargs: Any) -> Any:
        return LaunchProxy(self._kprof_span, self.__wrapped__.configure(*args, **kwargs))

    def forall(self, *args: Any, **kwargs: Any) -> Any:
        return LaunchProxy(self._kprof_span, self.__wrapped__.forall(*args, **kwargs))

    def specialize(self, *args: Any) -> Any:
        return KernelProxy(self._kprof_span, self.__wrapped__.specialize(*args))


class LaunchProxy(Proxy):
    """An annotated launch configuration, such as `kernel[grid, block]`.

    A kernel annotation opens no span here. It is stored in `thread.annotation`, from which the
    launch hook takes the name, so that the launch is recorded only once.
    """

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        span, launch = self._kprof_span, self.__wrapped__
        if span._category in (fmt.REGION, fmt.FENCE):
            with span:
                return launch(*args, **kwargs)
        if thread.annotation or not engine.live_epoch():
            return launch(*args, **kwargs)
        hooks.install_permanently()
        # If the launch hook could not be installed, record only the host's time.
        if state.missing_hooks & {"launch", "mlir launch", "simulated launch"}:
            with launches.with_dev_id(span, streams.current_dev_id(0)):
                return launch(*args, **kwargs)
        try:
            thread.annotation = span
            return launch(*args, **kwargs)
        finally:
            thread.annotation = None
