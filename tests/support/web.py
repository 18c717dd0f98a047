"""Exporting to WebAssembly, and running that in Node."""

import shutil
from importlib.util import find_spec

import onnx.parser
import pytest

from benchmarks.node import in_node
from onnxite.api import recipe_of
from onnxite.export import web

NEEDS_NODE = pytest.mark.skipif(
    not shutil.which("node") or not find_spec("ziglang"), reason="needs Node and the `link` extra"
)
_START = """
const { load } = await import("./net.mjs");
const failure = async (act) => {
  try {
    await act();
  } catch (error) {
    return error instanceof Error && error.message;
  }
  return "no error";
};
"""


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["" : 24]> {text}')


def exported(model, folder, **options):
    web.export(recipe_of(model, target="wasm32", **options), folder, "net")
    return folder


def with_module(folder, body, **given):
    """The body has `load`, `given`, and `failure`, which gives the message that a call throws."""
    return in_node(folder, _START + body, timeout=60, **given)


def outputs_in_node(folder, feeds, *options):
    """For each of `load`'s options, the outputs of each feed."""
    body = """
    const all = [];
    for (const options of given.options) {
      const [model, outputs] = [await load(options), []];
      if (model.threads !== options.threads) throw new Error("a worker did not start");
      if (model.relaxed !== options.relaxed) throw new Error("the other code was chosen");
      for (const x of given.feeds) {
        const y = await model.run(x);
        outputs.push(model.outputs.map(({ name }) => y[name]));
      }
      all.push(outputs);
    }
    return all;"""
    options = [{"threads": 1, "relaxed": True} | x for x in options]
    return with_module(folder, body, feeds=feeds, options=options)
