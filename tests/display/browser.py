"""What the tests of the tab and of the page share."""

import re

import pytest

NAMES = ["<img src=x onerror=alert(1)>", "</script>", "a&amp;b", "plain"]


def check_numbers(page, view, curves, at):
    threshold = view.locator("#facts .threshold").first
    page.expect(threshold).to_have_attribute("title", str(curves.thresholds[at].numpy()))
    chance = float(re.search(r"top probability above ([\d.]+)", threshold.text_content())[1])
    assert chance == pytest.approx(float((2 * curves.thresholds[at]).sigmoid()), abs=1e-4)
    fields = {
        "accuracy": curves.group_accuracy,
        "agnostic": curves.agnostic_accuracy,
        "robin_hood": curves.robin_hood_accuracy,
    }
    fields |= {
        "agnostic_gap": curves.agnostic_gap,
        "tpr": curves.group_tpr,
        "fpr": curves.group_fpr,
        "interval": curves.group_accuracy_low,
    }
    order = [NAMES.index(name) for name in view.locator("#groups tbody label span").all_text_contents()]
    assert view.locator("td.kept").all_text_contents() == [str(int(curves.group_kept[group, at])) for group in order]
    found = [float(text[:-1]) for text in view.locator("#classes td.sensitivity").all_text_contents()[1:]]
    assert sorted(found) == pytest.approx(sorted((100 * curves.group_sensitivity[:, at]).tolist()), abs=0.051)
    for column, values in fields.items():
        shown = [
            float(re.split("[%–]", text.replace("−", "-"))[0])
            for text in view.locator(f"td.{column}").all_text_contents()
        ]
        assert shown == pytest.approx((100 * values[order, at]).tolist(), abs=0.051)
