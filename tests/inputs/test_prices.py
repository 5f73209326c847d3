"""Price files as people save them."""

import pytest

from gpubus.inputs.prices import Prices
from pipeline.errors import UsageError

H100, T4 = "NVIDIA H100 80GB HBM3", "Tesla T4"
SAME = {
    "p.csv": "model,price\nH100,2.50\nT4,0.526\n",
    "german.csv": "\ufeffPreise\r\n\r\nModel;Price\r\nNVIDIA H100 80GB HBM3;2,50 €\r\ntesla t4;0,526 €\r\n",
    "dollars.tsv": "price\tmodel\tnote\n$2.5\tH100 80GB HBM3\tlist\n$.526\t*\t\n",
    "p.yaml": "H100: 2.50\nTesla T4: 0.526\n",
    "p.json": '{"H100": 2.5, "T4": "0.526"}',
}
REFUSED = {
    "model,price\nH100,2,50\n": "more cells than the header",
    "model;price\nH100;1,234\n": "write 1234 or 1,2340",
    "model;price\nH100;1.234\nT4;0,5\n": "can be read in two ways",
    "model,price\nH100,-1\n": "line 2: the price is '-1'",
    "model,price\nH100,nan\n": "write a number",
    "model,price\nH100,$1\nT4,1 EUR\n": "a second currency",
    "model,price\nH100,1\nnvidia h100,2\n": "a second price",
    "model,price\n": "has no prices",
    "gpu,cost\nH100,1\n": "no column model, price",
}


def prices(folder, text, name="p.csv"):
    (folder / name).write_bytes(text.encode())
    return Prices(folder / name)


@pytest.mark.parametrize(("name", "text"), SAME.items(), ids=list(SAME))
def test_each_form_gives_the_same_prices(tmp_path, name, text):
    read = prices(tmp_path, text, name)
    assert (read.of(H100), read.of(T4)) == (2.5, 0.526)


@pytest.mark.parametrize(("text", "cause"), REFUSED.items())
def test_a_wrong_file_is_refused(tmp_path, text, cause):
    with pytest.raises(UsageError, match=cause):
        prices(tmp_path, text)


def test_the_closest_row_wins_and_a_tie_is_refused(tmp_path):
    read = prices(tmp_path, "A10: 1\nA100: 2\nA100 80GB: 3\nA100 PCIe: 4\n", "p.yaml")
    models = ["NVIDIA A10", "NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB", "NVIDIA A10G", None]
    assert [read.of(model) for model in models] == [1, 2, 3, None, None]
    with pytest.raises(UsageError, match="A100 80GB and A100 PCIe both fit"):
        read.of("NVIDIA A100 80GB PCIe")


@pytest.mark.parametrize("size", ["80GB", "80 GB", "80G", "80GiB", "(80 GB)"])
def test_a_memory_size_fits_however_it_is_written(tmp_path, size):
    read = prices(tmp_path, f"model,price\nA100,1\nA100 {size},2\nA10G,3\n")
    models = ["NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB", "NVIDIA A10G", "NVIDIA A10"]
    assert [read.of(model) for model in models] == [1, 2, 3, None]


def test_the_row_for_all_others_needs_no_quotes_in_yaml(tmp_path):
    assert prices(tmp_path, "H100: 2.50\n*: 0.50\n", "p.yaml").of(T4) == 0.5


@pytest.mark.parametrize("end", ["\n", "", '\nL4,1,a 5" rack\n'])
def test_a_quote_that_is_left_open_does_not_swallow_the_rows_after_it(tmp_path, end):
    with pytest.raises(UsageError, match=r"line 3: .*close its quote"):
        prices(tmp_path, f'model,price,note\n*,1,\nH100,2,"list price\nT4,0.5,{end}')


def test_a_note_may_have_several_lines(tmp_path):
    assert prices(tmp_path, 'model,price,note\n"H100" ,2,"list\nprice"\nT4,1,\n').of(T4) == 1


STRAYS = {
    "a misspelt row, and *": ("H10O: 2\n*: 1", [T4, H100], {"H10O": H100}),
    "a wrong size, and no price": ("H100 94GB: 2\nT4: 1", [T4, "L4", H100], {"H100 94GB": H100}),
    "every model has its row": ("H100: 2\nL4: 1\n*: 1", [H100], {}),
    "every row has its model": ("H100: 2\nH100 80GB: 3\n*: 1", [H100, T4], {}),
    "no row could fit an unknown model": ("L4: 1", [None], {}),
}


@pytest.mark.parametrize(("text", "models", "want"), STRAYS.values(), ids=list(STRAYS))
def test_a_row_that_fits_nothing_is_paired_with_a_model_that_lacks_one(
    tmp_path, text, models, want
):
    assert prices(tmp_path, text, "p.yaml").strays(models) == want
