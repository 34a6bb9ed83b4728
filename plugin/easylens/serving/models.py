"""vLLM's model classes with the lens mixed in, named `EasyLens` + the stock name. Each is created on first access."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import vllm

from easylens.serving.config_checks import check_release
from easylens.serving.families import FAMILIES, Family

check_release(vllm.__version__)


class _RequireMiddlewareMixin:
    """Makes a multimodal processor reject images unless the middleware is active, since they would skip the lens."""

    lens_middleware_active = False  # set by `patch_engine`
    _is_profiling = False

    def get_dummy_mm_inputs(self, *args: Any, **kwargs: Any) -> Any:
        self._is_profiling = True
        try:
            return super().get_dummy_mm_inputs(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._is_profiling = False

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        if not (self.lens_middleware_active or self._is_profiling):
            raise ValueError(
                "This image would skip the lens. Use `easylens serve`, or give `vllm serve` "
                "--middleware easylens.serving.middleware.LensMiddleware."
            )
        return super().apply(*args, **kwargs)  # type: ignore[misc]


def _create_processor(stock_factory: Any, *args: Any, **kwargs: Any) -> Any:
    stock_class = type(stock_factory(*args, **kwargs))  # LLaVA's factory is a function, so only a call gives the class
    processor_class = type(stock_class.__name__, (_RequireMiddlewareMixin, stock_class), {})
    return processor_class(*args, **kwargs)


@cache
def _create_model_class(family: Family) -> type:
    from easylens.serving.worker.model import LensModelMixin

    stock_class = vllm.ModelRegistry.models[family.architecture].load_model_cls()
    stock_factories = stock_class._processor_factory
    factories = replace(stock_factories, processor=partial(_create_processor, stock_factories.processor))
    members = {"__module__": __name__, "_processor_factory": factories}
    metaclass = type(stock_class)
    model_class: type = metaclass(family.lens_architecture, (LensModelMixin, stock_class), members)
    return model_class


def __getattr__(name: str) -> type:
    """Return the model class `name`, ignoring the "@release" suffix that `register` appends."""
    architecture = name.partition("@")[0]
    for family in FAMILIES.values():
        if family.lens_architecture == architecture:
            return _create_model_class(family)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
