"""To be deleted once its callers use `rows.checked_rows`."""

from lightning_selective.functional.rows import Encoding, checked_rows


def settle(preds, target, input_type, ignore_index):  # noqa
    groups = target.new_zeros(len(target)).long() if hasattr(target, "new_zeros") else None
    rows = checked_rows(Encoding.checked(1, input_type, ignore_index), preds, target, groups)
    return input_type or "logits", rows.target
