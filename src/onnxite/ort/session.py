"""`InferenceSession`, over a compiled model."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onnxite.dtypes import as_dtype
from onnxite.errors import (
    InputError,
    OnnxiteError,
)
from onnxite.model import Model
from onnxite.ort import errors
from onnxite.ort.defaults import DEFAULTS
from onnxite.ort.opening import opened
from onnxite.ort.options import RunOptions, SessionOptions
from onnxite.ort.sharing import lending_form, shared_pairs
from onnxite.ort.values import IOBinding, OrtValue, tensor_type
from onnxite.runtime.arguments import check_destination
from onnxite.runtime.executable import Control
from onnxite.runtime.signature import TensorInfo

CPU = "CPUExecutionProvider"


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int


def _as_text(value: Any) -> Any:
    """ONNX Runtime takes any object among strings as its `str`."""
    if not isinstance(value, list) and getattr(value, "dtype", None) != np.dtype(object):
        return value
    spelled = lambda x: x if isinstance(x, (str, bytes)) else str(x)
    return np.vectorize(spelled, [object])(np.array(value, object))


def _all_results(model: Model, feeds: dict[str, Any], control: Control | None) -> tuple[Any, ...]:
    try:
        return model._execute(feeds, control)[1] if control else model._results(feeds)
    except InputError:  # only now is it worth looking through the strings
        texts = [x.name for x in model.inputs if x.element == "string" and x.is_plain]
        if not texts:
            raise
    return model._execute(feeds | {name: _as_text(feeds[name]) for name in texts}, control)[1]


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, (str, os.PathLike, bytes)):
            raise TypeError(f"expected a path or bytes, got {type(path_or_bytes).__name__}")
        self._sess_options = options = sess_options or SessionOptions()
        InferenceSession.set_providers(self, providers, provider_options)
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._model_path = source if isinstance(source, str) else None
        self._compiled = model = opened(source, options)
        self._comparison = None
        if DEFAULTS.comparisons:
            from onnxite.ort.comparing import Comparison

            self._comparison = Comparison(source, model.threads, DEFAULTS.comparisons)
        self._output_positions = {info.name: i for i, info in enumerate(model.outputs)}
        self._scalar_inputs = [info.name for info in model.inputs if info.shape == ()]
        self._with_vectors: dict[tuple[str, ...], Model] = {}
        self._lending: dict[tuple[Model, frozenset[tuple[str, str]]], Model | None] = {}

    def __setstate__(self, state: Any) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})  # of a subclass
        # Release 0.1.0 had none of these.
        lacking: dict[str, Any] = {"_lending": {}, "_comparison": None, "_model_path": None}
        vars(self).update(lacking | attributes)
        for name, value in slots.items():
            setattr(self, name, value)
        model = attributes.get("_compiled")
        is_released = "_source" in attributes  # of 0.1.0
        if is_released and model is not None and model._variants.recipe is None:
            from onnxite.driver import released

            model._variants.recipe = released.session_recipe(attributes)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        return self._outputs_for(output_names, input_feed, run_options, None)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, error)`, whose error may be ""."""
        self._check_names(output_names, feeds := dict(input_feed))

        def work() -> None:
            try:
                results, failure = self._outputs_for(output_names, feeds, run_options, None), ""
            except Exception as error:  # the callback is all that can hear of it
                results, failure = [], str(error) or repr(error)
            callback(results, user_data, failure)

        threading.Thread(target=work).start()

    def _check_names(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> None:
        positions = self._output_positions
        if unknown := [name for name in output_names or () if name not in positions]:
            raise errors.InvalidArgument(
                f"no output is named {unknown[0]!r}: {list(positions)} are"
            )
        if not self._compiled._required <= feeds.keys():
            missing = sorted(self._compiled._required - feeds.keys())
            raise errors.MissingInputsError(
                f"Required inputs ({missing}) are missing from input feed ({list(feeds)})."
            )

    def _outputs_for(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None,
        shared: Mapping[str, str] | None,
    ) -> list[Any]:
        self._check_names(output_names, input_feed)
        if run_options is not None and run_options.terminate:
            raise errors.Fail("the run was stopped: its options say to terminate")
        feeds = {n: x.numpy() if isinstance(x, OrtValue) else x for n, x in input_feed.items()}
        control = None if run_options is None else run_options._control
        if self._comparison:
            ours = partial(self._chosen_results, output_names, feeds, control, shared)
            return self._comparison.run(ours, output_names, feeds)
        return self._chosen_results(output_names, feeds, control, shared)

    def _chosen_results(
        self,
        output_names: Sequence[str] | None,
        feeds: dict[str, Any],
        control: Control | None,
        shared: Mapping[str, str] | None,
    ) -> list[Any]:
        try:
            model = self._fit_scalars(feeds) if self._scalar_inputs else self._compiled
            results = self._in_place(model, shared, feeds, control) if shared else None
            if results is None:
                results = _all_results(model, feeds, control)
        except OnnxiteError as error:
            raise errors.translated(error) from error.__cause__
        positions = self._output_positions
        return [results[positions[name]] for name in output_names] if output_names else [*results]

    def _in_place(
        self,
        model: Model,
        shared: Mapping[str, str],
        feeds: Mapping[str, Any],
        control: Control | None,
    ) -> tuple[Any, ...] | None:
        """None leaves it to a plain run, which also words any error, such as a full buffer's."""
        key = model, frozenset(shared.items())
        if key not in self._lending:
            self._lending[key] = lending_form(model, shared)
        if form := self._lending[key]:
            with suppress(OnnxiteError):
                return form._execute(feeds, control)[1]
        return None

    def _fit_scalars(self, feeds: dict[str, Any]) -> Model:
        """The model for these feeds, in which a scalar input may have the shape [1]."""
        model = self._compiled
        vectors = tuple(
            name for name in self._scalar_inputs if np.shape(feeds.get(name, 0)) == (1,)
        )
        may_show = any(info.shape == () for info in model.outputs)  # the extra axis
        if vectors and may_show and model._variants.recipe:
            if vectors not in self._with_vectors:
                self._with_vectors[vectors] = model._with_shapes(dict.fromkeys(vectors, (1,)))
            return self._with_vectors[vectors]
        for name in vectors:
            value = feeds[name]
            feeds[name] = value.reshape(()) if isinstance(value, np.ndarray) else value[0]
        return model

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        results = InferenceSession.run(self, output_names, input_dict_ort_values, run_options)
        return [OrtValue(result) for result in results]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        bound = iobinding._outputs
        if not bound:
            raise errors.InvalidArgument("no output is bound")
        shared = shared_pairs(iobinding._inputs, bound)
        results = self._outputs_for(list(bound), iobinding._inputs, run_options, shared)
        for position, (name, into) in enumerate(bound.items()):
            if into is not None:
                try:
                    check_destination(name, results[position], into)
                except InputError as error:
                    raise errors.translated(error) from None
                # NumPy copies nothing if the result is this very memory.
                into[...], results[position] = results[position], into
        iobinding._results = results

    def _node_arg(self, info: TensorInfo) -> NodeArg:
        kind = tensor_type(as_dtype(info.element))
        kind = f"seq({kind})" if info.sequence else kind
        kind = f"optional({kind})" if info.optional else kind
        kind = self._compiled._declared.map_types.get(info.name, kind)
        dims = () if info.sequence else info.shape or ()
        shape = [
            None if dim in ("?", f"{info.name}.{position}") else dim
            for position, dim in enumerate(dims)
        ]
        declared = self._compiled._declared.output_shapes.get(info.name, ())
        if len(declared) == len(shape):  # clients work sizes out from the file's names
            pairs = zip(shape, declared, strict=True)
            shape = [own if isinstance(own, int) or said is None else said for own, said in pairs]
        return NodeArg(info.name, kind, shape)

    def get_inputs(self) -> list[NodeArg]:
        return [self._node_arg(info) for info in self._compiled.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [self._node_arg(info) for info in self._compiled.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [self._node_arg(info) for info in self._compiled.overridable]

    def get_modelmeta(self) -> ModelMetadata:
        about: Mapping[str, Any] = self._compiled._declared.about
        return ModelMetadata(dict(self._compiled.metadata), **about)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(
        self,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        for provider in [providers] if isinstance(providers, str) else providers or ():
            if (name := provider if isinstance(provider, str) else provider[0]) != CPU:
                warnings.warn(
                    f"the provider {name!r} is not available: the CPU runs the model", stacklevel=2
                )

    def enable_fallback(self) -> None:
        """The CPU is the only provider, so there is nothing to fall back from."""

    def disable_fallback(self) -> None:
        """The CPU is the only provider, so there is nothing to fall back from."""

    def end_profiling(self) -> str:
        """No trace is written, so there is no file to name: see `onnxite profile`."""
        return ""
