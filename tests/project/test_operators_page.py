from docs.generate_operators import PAGE, page


def test_the_operators_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run python docs/generate_operators.py"
