"""Whether a sweep minimizes or maximizes its metric."""

import re

from omegaconf import DictConfig

from lightning_qn.errors import UsageError

DIRECTIONS = ("minimize", "maximize")

_WORDS = {
    "minimize": (
        "loss losses error errors err mse rmse mae msle rmsle mape smape nll bce crossentropy "
        "logloss perplexity ppl wer cer ece fid brier residual l1 l2 seconds iterations "
        "evaluations nonzero"
    ),
    "maximize": (
        "acc accuracy auc auroc rocauc auprc aupr ap map f1 fbeta precision recall sensitivity "
        "specificity r2 iou miou jaccard dice mcc kappa psnr ssim bleu rouge ndcg mrr reward"
    ),
}
_DIRECTION_BY_WORD = {word: name for name, words in _WORDS.items() for word in words.split()}
# These can reverse the direction of another word, as in neg_log_loss.
_REVERSING_WORDS = {"neg", "negative", "minus", "inv", "inverse", "drop", "gap", "reduction"}


def infer_direction(metric: object) -> str | None:
    """Return the direction for the name of a metric, or None if the name does not determine it.

    Whole words decide, and otherwise `higher_is_better` of the torchmetrics class with that name.
    """
    words = _split_words(str(metric))
    if _REVERSING_WORDS.intersection(words):
        return None
    directions = [direction for direction in map(_get_word_direction, words) if direction]
    if not directions:
        return _find_torchmetrics_direction(words)
    # dice_loss is a loss, but loss_dice and error_detection_f1 are ambiguous.
    if directions[-1] == "minimize" or "minimize" not in directions:
        return directions[-1]
    return None


def check_sweep_direction(config: DictConfig) -> None:
    """Raise `UsageError` unless `config.direction` is one of `DIRECTIONS`."""
    if config.direction is None:
        raise UsageError(
            f"The direction of metric {config.metric!r} is unknown. "
            "Add direction=minimize or direction=maximize."
        )
    if config.direction not in DIRECTIONS:
        raise UsageError(
            f"direction must be one of 'minimize', 'maximize', got {config.direction!r}."
        )


def _split_words(name: str) -> list[str]:
    """Split at punctuation, and at the case changes of any token that is not a known word."""
    words = []
    for token in re.findall(r"[A-Za-z0-9]+", name):
        if _get_word_direction(token.lower()):  # mAP, IoU
            words.append(token.lower())
        else:
            words += re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", token).lower().split()
    return words


def _get_word_direction(word: str) -> str | None:
    """Return the direction of a word, which may have a numeric suffix as in acc5 or map50."""
    return _DIRECTION_BY_WORD.get(word) or _DIRECTION_BY_WORD.get(word.rstrip("0123456789"))


def _find_torchmetrics_direction(words: list[str]) -> str | None:
    """Return the direction of the torchmetrics class whose name is a suffix of `words`."""
    import torchmetrics  # Imports torch, which takes seconds.

    class_names = {"".join(words[start:]) for start in range(len(words))}
    for package in (torchmetrics.classification, torchmetrics.regression, torchmetrics):
        for name, metric_class in vars(package).items():
            if name.lower().removeprefix("binary") in class_names or name.lower() in class_names:
                higher_is_better = getattr(metric_class, "higher_is_better", None)
                if higher_is_better is not None:
                    return "maximize" if higher_is_better else "minimize"
    return None
