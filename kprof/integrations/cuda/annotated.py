"""`@kprof.kernel` and `@kprof.region` above `@cuda.jit`."""

from typing import Any

from kprof.core.annotations import Annotation
from kprof.core.backend import engine
from kprof.core.proxy import Proxy
from kprof.integrations.cuda import adapter, hooks, launches, state, streams
from kprof.integrations.cuda.state import thread
from kprof.tracefile import layout as fmt


def wrap(span: Annotation, target: Any) -> Any:
    """Return `target` annotated, or None if it is not numba.cuda's."""
    kind = adapter.kind_of(target)
    if kind == "kernel":
        return KernelProxy(span, target)
    return LaunchProxy(span, target) if kind or type(target) is LaunchProxy else None


class KernelProxy(Proxy):
    """numba takes it for the kernel itself, so other kernels can call it, with no span."""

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
    """What `kernel[grid, block]` gives. The launch's hook takes the name from the thread."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        span, launch = self._kprof_span, self.__wrapped__
        if span._category in (fmt.REGION, fmt.FENCE):
            with span:
                return launch(*args, **kwargs)
        if thread.annotation or not engine.live_epoch():
            return launch(*args, **kwargs)
        hooks.keep()
        if state.missing & {"launch", "fake launch"}:
            with launches.on_device(span, streams.current_dev_id(0)):
                return launch(*args, **kwargs)
        try:
            thread.annotation = span
            return launch(*args, **kwargs)
        finally:
            thread.annotation = None
