import itertools

import pytest
import torch
from torch.testing import assert_close

from logifold import LogifoldError
from logifold.logic import Affine, QuantumClassicalGraph, QuantumGraph
from logifold.logic.quantum import born


def amplitudes(*shape, seed):
    return torch.randn(*shape, dtype=torch.complex128, generator=torch.Generator().manual_seed(seed))


def preparation(coordinates, sizes, seed):
    """Amplitudes that depend on the average through random complex matrices."""
    matrices = [amplitudes(coordinates + 1, size, seed=seed + size + i) for i, size in enumerate(sizes)]
    return lambda x: [x.to(matrix.dtype) @ matrix[1:] + matrix[0] for matrix in matrices]


def twins(seed):
    """Two qubits, then a qutrit or a sink: as a quantum-classical graph, and restricted to the corners."""
    first, second, third = (
        preparation(2, [3], seed),
        preparation(2, [2], seed + 10),
        preparation(2, [2, 2], seed + 20),
    )
    end, other = QuantumClassicalGraph((1,)), QuantumClassicalGraph((1, 1))
    middle = QuantumClassicalGraph((2,), arrows=(second, end))
    classical = QuantumClassicalGraph(
        (1, 1), Affine([-1, -1], 1.3), {"+": (first, middle), "-": (third, other)}
    )

    def at(*point):
        return torch.tensor([point], dtype=torch.float64)

    end, other = QuantumGraph((1,)), QuantumGraph((1, 1))
    middle = QuantumGraph((2,), {(i,): (second(at(i == 1, i == 2)), end) for i in range(3)})
    arrows = {basis: (first(at(*basis)), middle) for basis in itertools.product(range(2), repeat=2)}
    return classical, QuantumGraph((1, 1), arrows | {(1, 1): (third(at(1, 1)), other)})


@pytest.mark.parametrize("seed", range(3))
def test_one_copy_is_the_quantum_graph(seed):
    classical, quantum = twins(seed)
    state = [amplitudes(20, 2, seed=seed), amplitudes(20, 2, seed=seed + 1)]
    assert_close(classical.probabilities(state, 1), quantum.probabilities(state), rtol=0, atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_many_copies_near_the_fuzzy_graph(seed):
    classical, _ = twins(seed)
    state = [[[2, 1j], [1, 3]], [[1, -1], [1j, 4]]]
    limit = classical.limit.probabilities(born(state, (1, 1)))
    gaps = [float((classical.probabilities(state, n) - limit).abs().max()) for n in (1, 4, 16, 48)]
    print("gaps at 1, 4, 16 and 48 copies:", *(f"{gap:.4f}" for gap in gaps))
    assert gaps == sorted(gaps, reverse=True) and gaps[-1] < min(0.03, gaps[0] / 5)
    many = [torch.tensor(factor[0]).expand(20_000, 2) for factor in state]
    shares = classical.sample(many, 10**9, seed).bincount(minlength=6) / 20_000
    assert_close(shares.double(), limit[0], rtol=0, atol=0.015)


def test_sampling_is_seeded_and_follows_the_probabilities():
    classical, quantum = twins(0)
    state = [torch.tensor([1, 1j]).expand(20_000, 2), [1, 2]]
    one = [[1, 1j], [1, 2]]
    for sample, exact in [
        (lambda seed: quantum.sample(state, seed), quantum.probabilities(one)),
        (lambda seed: classical.sample(state, 5, seed), classical.probabilities(one, 5)),
    ]:
        assert torch.equal(sample(1), sample(1)) and not torch.equal(sample(1), sample(2))
        assert_close(sample(1).bincount(minlength=6).double() / 20_000, exact[0], rtol=0, atol=0.015)


def test_averaging_is_not_linear_and_a_third_is_exact():
    yes, no = ((lambda _: [], QuantumClassicalGraph(())) for _ in range(2))
    graph = QuantumClassicalGraph((1,), Affine([3], -1), {"+": yes, "-": no})
    p = torch.linspace(0, 1, 9, dtype=torch.float64)
    state = torch.column_stack([1 - p, p]).sqrt()
    assert_close(graph.probabilities(state, 1)[:, 0], p)
    assert_close(graph.probabilities(state, 3)[:, 0], 1 - (1 - p) ** 3)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: QuantumGraph((1,), {(0,): ([], QuantumGraph(()))}), r"\(1,\) needs an arrow"),
        (lambda: QuantumGraph((1,)).probabilities([[0, 0]]), "zero vector"),
        (lambda: QuantumGraph((1,)).probabilities([1, 0]), "one array per factor"),
        (lambda: twins(0)[0].probabilities([[1, 0], [1, 0]], 10**6), "more than 5,000"),
        (lambda: twins(0)[0].sample([[1, 0], [1, 0]], 0), "copies"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(LogifoldError, match=message):
        attempt()
