"""PyTorch's modules, by both paths, against eager PyTorch. `make test-torch` installs it."""

import pytest

import onnxite

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn, assert_close = torch.nn, torch.testing.assert_close


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4)

    def forward(self, x, scale=1, *, shift=None):
        y = self.norm(self.conv(x)).relu() * scale
        return {"y": y if shift is None else y + shift, "rows": x.shape[0], "nothing": None}


class Forking(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[0] % 2 == 0 and x.shape[1] > 4 else x


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def test_a_module_is_called_as_it_was():
    net, shift = Net().eval(), torch.ones(1)
    example = {"x": torch.randn(1, 3, 9), "scale": 2, "shift": shift}
    model = onnxite.compile(net, example=example, dynamic=True)
    for x in (torch.randn(1, 3, 9), torch.randn(5, 3, 20)):
        assert_close(model(x, 2, shift=shift), net(x, 2, shift=shift))
    assert type(model(x.numpy(), 2, shift=shift.numpy())["y"]).__module__ == "numpy"
    with pytest.raises(onnxite.InputError, match="'scale' was 2 in the example"):
        model(x, 3, shift=shift)
    with pytest.raises(onnxite.InputError, match="arguments like the example's"):
        model(x)
    with torch.enable_grad(), pytest.raises(onnxite.InputError, match="needs a gradient"):
        model(x.requires_grad_(), 2, shift=shift)


@pytest.mark.parametrize("is_program", [False, True])
def test_sizes_that_would_take_another_path_are_refused(is_program):
    example, sizes = (torch.ones(4, 6),), (dict.fromkeys((0, 1), torch.export.Dim.AUTO),)
    if is_program:
        model = onnxite.compile(torch.export.export(Forking(), example, dynamic_shapes=sizes))
    else:
        model = onnxite.compile(Forking(), example=example, dynamic=sizes)
    assert_close(model(torch.ones(2, 9)), torch.full((2, 9), 2.0))
    for shape in ((3, 6), (4, 3)):
        with pytest.raises(onnxite.InputError, match="exported for"):
            model(torch.ones(shape))


def test_bfloat16_crosses_both_ways():
    x = torch.randn(3).bfloat16()
    assert_close(onnxite.compile(nn.ReLU(), example=x)(x), x.relu())


class Writing(nn.Module):
    def forward(self, x):
        return x.add_(1) * 2


class Peeking(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (nn.BatchNorm1d(3), "writes to .*eval"),
        (Writing(), "writes to 'x'"),
        (Peeking(), "cannot export Peeking"),
    ],
)
def test_what_cannot_be_exported_is_refused(module, cause):
    with pytest.raises(onnxite.UnsupportedError, match=cause):
        onnxite.compile(module, example=(torch.ones(2, 3, 9),))


def test_the_back_end_follows_sizes_and_weights():
    net = Net().eval()
    compiled = torch.compile(net, backend="onnxite")
    for shape in ((2, 3, 9), (3, 3, 12), (5, 3, 20)):
        x = torch.randn(shape)
        assert_close(compiled(x), net(x))
    for change in (lambda: net.conv.bias.add_(1), lambda: net.conv.weight.data.mul_(2)):
        change()
        assert_close(compiled(x), net(x))
    with torch.enable_grad(), pytest.raises(onnxite.InputError, match="needs a gradient"):
        compiled(x)


def test_one_graph_serves_modules_with_other_weights():
    apply, x = torch.compile(lambda layer, x: layer(x).tanh(), backend="onnxite"), torch.randn(2, 3)
    layers = [nn.Linear(3, 3), nn.Linear(3, 3)]
    for layer in layers * 2:
        assert_close(apply(layer, x), layer(x).tanh())


def test_results_have_eager_strides_and_views_and_writes_land():
    def function(a, count):
        h = a.relu_() * count
        return h.t(), h[1], a[:, 1:], h.sum(0).expand(2, -1)

    compiled = torch.compile(function, backend="onnxite")
    for count, shape in enumerate([(2, 3), (4, 5), (6, 7)], 2):
        ours, theirs = (x := torch.randn(shape)), x.clone()
        got, want = compiled(ours, count), function(theirs, count)
        for results in (got, want):
            results[1].zero_(), results[2].add_(1)
        assert_close((got, ours), (want, theirs), check_stride=True)


def test_weights_that_count_no_writes_are_followed():
    with torch.inference_mode():
        net, ids = nn.Sequential(nn.Embedding(99, 4), nn.Linear(4, 99)), torch.tensor([5])
        compiled = torch.compile(net, backend="onnxite")
        compiled(ids)
        net[0].weight.data[5], net[1].weight.data[3, 1] = 9, 7
        assert_close(compiled(ids), net(ids))


def test_a_dict_is_an_argument_in_any_order():
    class Summing(nn.Module):
        def forward(self, parts):
            return parts["a"] - parts["b"]

    x = torch.ones(2)
    model = onnxite.compile(Summing(), example=({"a": x, "b": x},))
    assert_close(model({"b": x, "a": 3 * x}), 2 * x)
