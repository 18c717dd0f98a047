"""The operators on strings and encoded images."""

import numpy as np
import pytest
from onnx import helper

import onnxite
from onnxite.host.patterns import compiled_pattern
from support import assert_agrees, make_model, outputs_of
from support.arrays import ints, strings
from support.nodes import check_feeds, node_model


def test_counting_the_words_of_documents():
    nodes = [
        helper.make_node(
            "Tokenizer",
            ["x"],
            ["words"],
            domain="com.microsoft",
            mark=0,
            mincharnum=2,
            pad_value="#",
            tokenexp=r"\pL+",
        ),
        helper.make_node(
            "TfIdfVectorizer",
            ["words"],
            ["y"],
            mode="TFIDF",
            min_gram_length=1,
            max_gram_length=2,
            max_skip_count=1,
            pool_strings=["to", "été", "to", "be", "be", "to"],
            ngram_counts=[0, 2],
            ngram_indexes=[2, 0, 3, 1],
            weights=[1.0, 2.0, 3.0, 4.0],
        ),
    ]
    feed = {"x": strings("to be or to be", "un été, a to", "")}
    assert_agrees(make_model(nodes, feed, ["words", "y"]), feed)


@pytest.mark.parametrize(
    "pattern",
    [
        r"\w+",
        r"[[:alpha:]\d]+",
        r"\p{Lu}\pL*",
        r"a(?i)b|cd",
        r"\Qa.\E\x{62}?",
        r"[^\W_]+$\n?",
        r"[]a[]+",
    ],
)
def test_patterns_have_re2_s_meaning(pattern):
    texts = strings("ab", "aB", "CD", "Été", "a.", "a.b", "a1", "ab\n", "a_", "[a]", "")
    check_feeds("RegexFullMatch", [{"x": texts}], pattern=pattern)


def test_a_bad_pattern_is_refused():
    with pytest.raises(onnxite.OnnxiteError, match="no regular expression"):
        compiled_pattern("(")


def test_bytes_that_are_no_image_decode_to_nothing():
    feed = {"x": ints(1, 2, 3).astype(np.uint8)}
    assert outputs_of(node_model("ImageDecoder", feed), feed)[0].shape == (0, 0, 3)


@pytest.mark.parametrize(
    "pattern", [r"(?i)\W", "a{,2}", "[:alpha:]+", r"\B", "(?U)a+", r"(\w+\s?)+"]
)
def test_where_re2_is_unlike_python(pattern):
    texts = strings("k", "s", "a", "aa", "a{,2}", ":", "b", "", "a" * 60 + "!")
    check_feeds("RegexFullMatch", [{"x": texts}], pattern=pattern)


@pytest.mark.parametrize(
    "how",
    [
        {"tokenexp": "a|ab|abc", "mincharnum": 2},
        {"tokenexp": ".", "mincharnum": 1},
        {"separators": [""], "mincharnum": 1},
        {"separators": [" |  c", "b"], "mincharnum": 1},
        {"separators": ["b*"], "mincharnum": 1},
    ],
)
def test_tokenizer(how):
    feeds = [{"x": strings("abc ab  cé\na", "", "a")}, {"x": strings("", "")}]
    check_feeds("com.microsoft:Tokenizer", feeds, mark=1, pad_value="#", **how)


@pytest.mark.parametrize("most", [{}, {"maxsplit": 0}, {"maxsplit": 1}])
def test_only_spaces_split_by_default(most):
    texts = strings(" a\tb  c\xa0d e ", "  ", "", "x ")
    check_feeds("StringSplit", [{"x": texts}], outputs=2, **most)
