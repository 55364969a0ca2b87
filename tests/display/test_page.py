"""The page for reviewers in headless Chromium: it opens with the decision, and has all that a decision needs."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from toys import loader, shortcut_model, shortcut_rows, trainer, watch

from lightning_selective import evaluate
from lightning_selective.cli import main


def rows(seed=0, skill=(1.5, 1.5), size=4000):
    """Logits, targets and sites. ``skill`` is how far each site's classes lie from the decision threshold."""
    random = np.random.default_rng(seed)
    site, target = np.arange(size) % 2, np.arange(size) // 2 % 2
    logits = (2 * target - 1) * np.take(skill, site) + random.normal(size=size)
    return logits, target, pd.DataFrame({"site": np.take(["north", "south"], site)})


def read(page, report=None, **options):
    """Open the page, and return its headline and the terms beside it."""
    if report is not None:
        report.to_html("page.html", **options)
    page.goto(Path("page.html").resolve().as_uri())
    headline = page.locator("#decision h2").text_content()
    terms = zip(*(page.locator(f"#decision {tag}").all_text_contents() for tag in ("dt", "dd")), strict=True)
    return headline, dict(terms)


def bottom(page, selector):
    box = page.locator(selector).last.bounding_box()
    return box["y"] + box["height"]


def check_first_screen(page):
    assert page.locator("article .lead").count() == 3
    assert bottom(page, "#decision") < bottom(page, "article .status") < bottom(page, "article .lead") <= 720
    assert page.locator("#accuracy .plot").bounding_box()["y"] < 620


def test_a_repaired_and_certified_page_has_it_all(page):
    model, fitter = shortcut_model(), trainer(callback := watch(repair=True))
    fitter.validate(model, loader(*shortcut_rows(3000, 1), batch_size=1000), verbose=False)
    fitter.test(model, loader(*shortcut_rows(6000, 2), batch_size=1000), verbose=False)
    assert read(page, callback.report)[0] == "Do not ship"
    assert "repair=True" not in page.locator("main").inner_text()

    repaired = callback.report.second_opinion
    certificate = repaired.certify(accuracy=0.85)
    headline, terms = read(page, repaired)
    check_first_screen(page)
    assert headline.startswith("Ship") and terms["Promise"].startswith("At least 85% accuracy in every group")
    chance = float(re.match(r"Answer when the probability is above ([\d.]+\d)", terms["Rule"])[1])
    assert chance == pytest.approx(float(torch.tensor(certificate.threshold).sigmoid()), abs=1e-4)
    assert f"{1 - certificate.coverage:.1%} of the rows" in terms["Cost"]
    assert f"with {1 - min(certificate.group_coverage):.1%}" in terms["Cost"]
    before = callback.report.to_frame(certificate.coverage - 1e-10).accuracy.min()
    assert f"from {before:.1%} to {min(certificate.group_accuracy):.1%} with the second opinion" in terms["Repair"]
    page.expect(page.locator(".gain")).to_contain_text("class 1 (sensitivity)")
    assert not re.search(r"certify|repair=True", page.locator("article").inner_text())


def test_a_serious_finding_ships_only_under_a_certificate_that_covers_it(page):
    assert read(page, evaluate(*rows()))[0] == "Do not ship yet"
    logits, target, table = rows(skill=(2.5, 0.4))
    table.assign(z=logits, y=target).to_csv("rows.csv")
    command = ["audit", "rows.csv", "--logits", "z", "--target", "y", "--group", "site", "--html", "page.html"]
    assert main([*command, "--min-worst-accuracy", "0.5"]) == 0
    assert read(page)[0] == "Do not ship"
    for accuracy in ("0.6", "0.99"):  # the first is certified, with the gap still open
        assert main([*command, "--certify", accuracy]) == (0 if accuracy == "0.6" else 3)
        assert read(page)[0] == "Do not ship"
    assert main([*command, "--missed", "0.2", "--false-alarms", "0.2"]) == 0
    assert read(page)[0].startswith("Ship") and "Do not ship" not in page.locator("main").inner_text()


def test_a_comparison_and_a_check_are_on_the_page(page):
    rule = evaluate(*rows()).certify(accuracy=0.95)
    baseline, new = evaluate(*rows(1)), evaluate(*rows(1, skill=(1.5, 0.5)))
    headline, terms = read(page, new, baseline=baseline, rule=rule)
    assert headline == "Do not ship" and terms["Baseline"] == new.compare(baseline).lines[0]
    page.expect(page.locator("#decision")).to_contain_text(new.check(rule).broken[0])
    assert "broken" in page.locator("article .lead").last.text_content()
    page.expect(page.locator(".baseline")).to_contain_text("loses on site=south")

    headline, terms = read(page, baseline, rule=rule)
    chance = re.search(r"above ([\d.]+\d)", terms["Rule"])[1]
    assert headline == "Ship" and f"above {chance} " in rule.message
    assert "certify" not in page.locator("article").inner_text()
    answered = np.abs(rows(1)[0]) / 2 >= rule.threshold
    page.expect(page.locator("#coverage-value")).to_contain_text(f"{answered.mean():.1%}")


def test_a_users_confidence_keeps_its_units(page):
    confidence = np.arange(600) * 10.0
    report = evaluate(correct=(confidence > 2000) | (confidence % 20 > 0), confidence=confidence)
    threshold = report.certify(accuracy=0.95).threshold
    assert read(page, report)[1]["Rule"] == f"Answer when the confidence is at least {threshold}."


def test_each_share_of_a_triage_rule_names_its_base(page):
    logits, target, table = rows(skill=(1, 1))
    report = evaluate(logits, target, table)
    rule = report.triage(missed=0.05, false_alarms=0.05)
    headline, terms = read(page, report, triage=rule)
    assert headline == "Ship" and terms["Rule"].startswith("Clear the rows with a probability below")
    chance = 1 / (1 + np.exp(-logits))
    expected = {
        "rows reviewed": np.mean((chance >= rule.low) & (chance <= rule.high)),
        "positives missed": np.mean(chance[target == 1] < rule.low),
        "negatives flagged": np.mean(chance[target == 0] > rule.high),
    }
    header = page.locator(".triage thead th").all_text_contents()
    cells = page.locator(".triage tbody tr").first.locator("th, td").all_text_contents()
    for name, share in expected.items():
        assert cells[header.index(name)].endswith(f"({share:.1%})")
        assert f"{share:.1%} of the {name.split()[0]}" in terms["Cost"]
    assert "certify" not in page.locator("article").inner_text()


def test_fourteen_labels_on_a_screen_a_phone_and_paper(page):
    labels = [f"Finding number {number}" for number in range(14)]
    logits = np.stack([rows(number, (2, 2 - number / 7), 800)[0] for number in range(14)], 1)
    _, target, table = rows(size=800)
    report = evaluate(logits, np.stack([target] * 14, 1), table, labels=labels)
    assert read(page, report)[0] == "Do not ship"
    check_first_screen(page)
    page.locator("#label").select_option(labels[0])
    page.expect(page.locator("article")).to_have_class("ok")

    page.set_viewport_size({"width": 390, "height": 720})
    read(page)
    assert bottom(page, "article .lead") <= 720 and page.evaluate("document.documentElement.scrollWidth") <= 390

    page.set_viewport_size({"width": 700, "height": 1000})
    page.emulate_media(media="print")
    check_first_screen(page)
    page.expect(page.locator(".printed-label > h2:visible")).to_have_text(labels)
    page.expect(page.locator(".printed-label figcaption:visible", has_text="Sensitivity")).to_have_count(14)
    assert len(re.findall(rb"/Type /Page\b", page.pdf())) <= 10
