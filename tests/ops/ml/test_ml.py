"""The operators of ai.onnx.ml, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxite
from support import assert_agrees, assert_matches, outputs_of, random, run_onnxruntime
from support.arrays import floats, strings
from support.nodes import node_model

MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
VALUES = floats(-np.inf, -1, 0, 0.5, 1, np.inf, np.nan)
SAMPLES = [{"x": random(n, 4)} for n in (1, 9, 33)]


def ml_model(op, feed, version=1, **options):
    model = node_model(f"ai.onnx.ml:{op}", feed, **options)
    model.opset_import[1].version = version
    return model


def check_ml(op, feeds, **options):
    assert_agrees(ml_model(op, feeds[0], **options), *feeds)


def numbers(*shape):
    return random(*shape, seed=1).ravel().tolist()


def forest(trees, prefix, targets, votes=1, depth=5, least=-4):
    """Attributes of lopsided trees with every kind of test. Weights are eighths, so sums tie."""
    rng, nodes, leaves = np.random.default_rng(trees), [], []

    def grow(tree, first, level):
        node = {"treeids": tree, "nodeids": len(nodes) - first, "modes": "LEAF"}
        node |= {"featureids": int(rng.integers(4)), "values": float(rng.choice(VALUES[:-1]))}
        node |= {"truenodeids": 0, "falsenodeids": 0}
        node |= {"missing_value_tracks_true": int(rng.integers(2))}
        nodes.append(node)
        if level < depth and rng.random() < 0.8:
            node["modes"] = str(rng.choice(MODES))
            node["truenodeids"] = grow(tree, first, level + 1)
            node["falsenodeids"] = grow(tree, first, level + 1)
        else:
            for target in rng.permutation(targets)[:votes].tolist():
                leaf = {"treeids": tree, "nodeids": node["nodeids"], "ids": target}
                leaves.append({**leaf, "weights": float(rng.integers(least, 5)) / 8})
        return node["nodeids"]

    for tree in range(trees):
        grow(tree, len(nodes), 0)
    parts = {"nodes": nodes, prefix: leaves}
    return {
        f"{name}_{key}": [row[key] for row in rows]
        for name, rows in parts.items()
        for key in rows[0]
    }


def on_thresholds(*counts):
    return [{"x": np.random.default_rng(n).choice(VALUES, (n, 4))} for n in counts]


@pytest.mark.parametrize(
    ("trees", "targets", "aggregate"),
    [(1, 1, "SUM"), (3, 2, "AVERAGE"), (11, 7, "MIN"), (11, 2, "MAX"), (70, 7, "SUM")],
)
def test_tree_regressor_at_thresholds_infinities_and_nan(trees, targets, aggregate):
    options = {"n_targets": targets, "aggregate_function": aggregate}
    if aggregate == "SUM":  # otherwise ONNX Runtime drops the base of a target that has no vote
        options["base_values"] = numbers(targets)
    check_ml(
        "TreeEnsembleRegressor",
        on_thresholds(1, 7, 300),
        **options,
        **forest(trees, "target", targets),
    )


@pytest.mark.parametrize(
    ("classes", "voted", "least", "transform"),
    [
        (3, 3, -4, "SOFTMAX"),
        (3, 3, 0, "SOFTMAX_ZERO"),
        (2, 1, 0, "NONE"),
        (2, 1, -4, "LOGISTIC"),
        (2, 2, 1, "NONE"),
    ],
)
def test_tree_classifier(classes, voted, least, transform):
    nodes = forest(3, "class", voted, votes=voted, least=least)
    model = ml_model(
        "TreeEnsembleClassifier",
        SAMPLES[0],
        outputs=2,
        post_transform=transform,
        classlabels_int64s=[0, 1, 7][:classes],
        **nodes,
    )
    (feed,) = on_thresholds(99)
    (labels, scores), want = outputs_of(model, feed), run_onnxruntime(model, feed)
    np.testing.assert_allclose(scores, want[1], atol=1e-6)
    np.testing.assert_array_equal(labels, want[0] if voted != 2 else want[1].argmax(1))


def test_trees_give_the_same_bits_on_any_number_of_threads():
    nodes = forest(70, "target", 1)
    nodes["target_weights"] = numbers(len(nodes["target_weights"]))
    model, feed = (
        ml_model("TreeEnsembleRegressor", SAMPLES[0], n_targets=1, **nodes),
        {"x": random(999, 4)},
    )
    one, two = (onnxite.compile(model, threads=n).run(feed)["y0"] for n in (1, 2))
    np.testing.assert_array_equal(one, two)


def test_tree_membership():
    tensor = numpy_helper.from_array
    model = ml_model(
        "TreeEnsemble",
        SAMPLES[0],
        version=5,
        n_targets=1,
        tree_roots=[0],
        nodes_modes=tensor(np.array([6], np.uint8)),
        nodes_featureids=[0],
        nodes_splits=tensor(floats(0)),
        nodes_truenodeids=[1],
        nodes_trueleafs=[1],
        nodes_falsenodeids=[0],
        nodes_falseleafs=[1],
        membership_values=tensor(floats(1, -np.inf, 0, np.nan)),
        leaf_targetids=[0, 0],
        leaf_weights=tensor(floats(0, 1)),
    )
    assert outputs_of(model, {"x": VALUES[:, None]})[0].ravel().tolist() == [1, 0, 1, 0, 1, 0, 0]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("nodes_truenodeids", 0, "cycle"),
        ("nodes_truenodeids", 999, "missing"),
        ("nodes_featureids", 4, "need 5 features"),
        ("target_ids", 1, "out of range"),
    ],
)
def test_a_broken_tree_names_the_node(name, value, message):
    nodes = forest(1, "target", 1)
    nodes[name][0] = value
    with pytest.raises(onnxite.OnnxiteError, match=f"'it'.*{message}"):
        outputs_of(ml_model("TreeEnsembleRegressor", SAMPLES[0], n_targets=1, **nodes), SAMPLES[0])


@pytest.mark.parametrize(("rows", "transform"), [(3, "SOFTMAX"), (3, "LOGISTIC"), (1, "NONE")])
def test_linear_classifier(rows, transform):
    options = {
        "coefficients": numbers(rows, 4),
        "intercepts": numbers(rows),
        "post_transform": transform,
    }
    check_ml(
        "LinearClassifier",
        SAMPLES,
        outputs=2,
        classlabels_strings=["a", "b", "c"][: max(rows, 2)],
        **options,
    )


@pytest.mark.parametrize(
    ("kernel", "counts", "calibrated"),
    [("RBF", [2, 9, 3], True), ("POLY", [2, 1, 3, 2], False), ("SIGMOID", [2, 3], False)],
)
def test_svm_classifier(kernel, counts, calibrated):
    classes, vectors = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    options = {"prob_a": numbers(pairs), "prob_b": numbers(1, pairs)} if calibrated else {}
    check_ml(
        "SVMClassifier",
        SAMPLES,
        outputs=2,
        kernel_type=kernel,
        kernel_params=[0.2, 0.5, 3.0],
        support_vectors=numbers(vectors, 4),
        coefficients=numbers(classes - 1, vectors),
        vectors_per_class=counts,
        rho=numbers(pairs, 1),
        classlabels_ints=list(range(classes)),
        **options,
    )


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("Scaler", {"offset": numbers(4), "scale": numbers(1, 4)}),
        ("Binarizer", {"threshold": 0.5}),
        *[("Normalizer", {"norm": norm}) for norm in ("MAX", "L1", "L2")],
        ("Imputer", {"imputed_value_floats": numbers(4)}),
        ("FeatureVectorizer", {"inputdimensions": [6]}),
        ("OneHotEncoder", {"cats_int64s": [1, -1, 0]}),
        (
            "LinearRegressor",
            {"coefficients": numbers(2, 4), "intercepts": numbers(2), "targets": 2},
        ),
        (
            "SVMRegressor",
            {"coefficients": numbers(4), "rho": [0.5], "one_class": 1, "kernel_params": [0.0] * 3},
        ),
    ],
)
def test_numeric_features(op, options):
    check_ml(op, [*SAMPLES, {"x": np.zeros((2, 4), np.float32)}], **options)


def test_string_categories_that_the_model_has_never_seen():
    feeds = [{"x": strings("b", "new", "", "a")}, {"x": strings()}]
    check_ml("CategoryMapper", feeds, cats_strings=["a", "b", ""], cats_int64s=[5, 6, 7])
    with pytest.raises(onnxite.OnnxiteError, match=r"'it'.*category is unknown"):
        outputs_of(ml_model("OneHotEncoder", feeds[0], cats_strings=["a", "b"], zeros=0), feeds[0])


def test_label_encoder_matches_nan_and_takes_the_last_of_equal_keys():
    feed = {"x": floats(np.nan, -0.0, 2, 3)}
    options = {
        "keys_floats": [0.0, np.nan, 2.0, 2.0],
        "values_strings": ["zero", "nan", "old", "new"],
    }
    (got,) = outputs_of(ml_model("LabelEncoder", feed, version=4, **options), feed)
    assert got.tolist() == ["nan", "zero", "new", "_Unused"]


def test_zip_map_gives_a_list_of_dicts():
    feed = {"x": floats([1, 2], [3, 4])}
    (got,) = outputs_of(ml_model("ZipMap", feed, classlabels_strings=["a", "b"]), feed)
    assert got == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("DictVectorizer", {"int64_vocabulary": [3, 9, 1]}),
        ("CastMap", {}),
        ("CastMap", {"cast_to": "TO_INT64", "map_form": "SPARSE", "max_map": 5}),
    ],
)
def test_a_map_as_input(op, options):
    model = ml_model(op, SAMPLES[0], **options)
    value = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.INT64, value))
    assert_agrees(model, {"x": {3: 1.5, 1: -2.0}})


@pytest.mark.parametrize(
    ("element", "feed"), [(TensorProto.INT64, {"b": 2**60 + 1}), (TensorProto.DOUBLE, {"a": 0.1})]
)
def test_dict_vectorizer_keeps_the_type_of_the_values(element, feed):
    model = ml_model("DictVectorizer", SAMPLES[0], string_vocabulary=["a", "b"])
    value = helper.make_tensor_type_proto(element, None)
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.STRING, value))
    want = np.array([[feed.get(key, 0) for key in "ab"]], helper.tensor_dtype_to_np_dtype(element))
    assert_matches(outputs_of(model, {"x": feed})[0], want, rtol=0, atol=0)
