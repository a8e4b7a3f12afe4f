import pytest
import torch
from sklearn import metrics
from torchmetrics.functional.classification import multiclass_calibration_error

from logifold.voting import scores
from logifold.voting.metrics import log_loss


def test_scores_agree_with_other_libraries():
    generator = torch.Generator().manual_seed(0)
    probabilities = (2 * torch.randn(500, 4, generator=generator)).double().softmax(1)
    labels = torch.multinomial(probabilities.sqrt(), 1, generator=generator)[:, 0]
    confidences, correct = probabilities.amax(1), probabilities.argmax(1) == labels
    assert log_loss(probabilities, labels) == pytest.approx(metrics.log_loss(labels, probabilities))
    expected = float(multiclass_calibration_error(probabilities, labels, 4))
    assert scores.calibration_error(confidences, correct) == pytest.approx(expected, abs=1e-5)


def test_the_risk_coverage_curve_by_hand():
    coverage, risk = scores.risk_coverage(torch.tensor([0.5, 0.9, 0.7]), torch.tensor([True, True, False]))
    assert coverage.tolist() == pytest.approx([1 / 3, 2 / 3, 1])
    assert risk.tolist() == pytest.approx([0, 1 / 2, 1 / 3])


def test_tied_confidences_gain_nothing_from_the_order_of_the_rows():
    _, risk = scores.risk_coverage(torch.ones(10), torch.arange(10) < 7)
    assert risk.tolist() == pytest.approx([0.3] * 10)


@pytest.mark.parametrize(("wins", "losses"), [(0.1, 0.05), (0.004, 0.001)])
def test_the_paired_interval_covers_the_true_difference(wins, losses):
    luck = torch.rand(1000, 400, generator=torch.Generator().manual_seed(0))
    intervals = [scores.paired_interval(row < 1 - losses, row > wins)[1:] for row in luck]
    assert sum(low <= wins - losses <= high for low, high in intervals) >= 930
