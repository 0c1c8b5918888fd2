import numpy as np
import pytest

from orchestrator.distill.catalogue import Catalogue, Fit
from orchestrator.distill.items import Item, read_embeddings, read_items
from orchestrator.distill.rewriting import Decoder, Rewriter
from orchestrator.errors import InputError

CSV = 'id,title,by\n1,"Tides, Vol. 1",Ann Lee\n2,It,\n'
BOOKS = [("Tides", "Ann Lee"), ("Tides", "Bo Ek"), ("It", "Cy Oh"), ("Tides of May", "Ann Lee")]


def read(folder, text):
    (folder / "items").write_text(text)
    return read_items(folder / "items", "id", ["title", "by"], needs_text=True)


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeffOur books\r\n\r\nID;Title;By;Price\r\n1;Tides, Vol. 1;Ann Lee;3\r\n;;;\r\n2; It ;;4\r\n",
        '{"id": 1, "Title": "Tides, Vol. 1", "by": ["Ann Lee"]}\n\n{"id": 2, "title": "It", "by": null}\n',
    ],
)
def test_items_read_the_same_however_they_were_saved(tmp_path, text):
    assert read(tmp_path, text) == [Item("1", ["Tides, Vol. 1", "Ann Lee"]), Item("2", ["It", ""])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV + "1,Again,\n", "items:4: the id '1' is on an earlier line"),
        (CSV + "3,,\n", "items:4: this item has no title, by"),
        (CSV + "3,Tides, Vol. 2,Ann Lee\n", "items:4: this row has 4 cells"),
        (CSV.replace("title", "name"), "no header has the columns id, title, by"),
        ("", "it has no items"),
    ],
)
def test_bad_items_get_a_message(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("values", "message"), [(np.ones((2, 4)), "a row for each of 3"), ([[1], [np.nan], [1]], "row 2")]
)
def test_bad_embeddings_get_a_message(tmp_path, values, message):
    np.save(tmp_path / "values.npy", values)
    with pytest.raises(InputError, match=message):
        read_embeddings(tmp_path / "values.npy", 3)


def test_codes_stay_unique_and_old_ones_stay_as_they_are(tmp_path):
    first = Catalogue(tmp_path, Fit("id", [], 2), [])
    first.add([Item("a", []), Item("=b", [])], [(1, 0, 1)] * 2)
    first.save()
    later = Catalogue.load(tmp_path)
    later.add([Item("-3", []), Item("d", [])], [(1, 0, 1), (0, 0, 0)])
    later.save()
    rows = ["id,code", "a,<a_1><b_0><c_1>", "'=b,<a_1><b_0><c_1><d_1>", "-3,<a_1><b_0><c_1><d_2>", "d,<a_0><b_0><c_0>"]
    assert (tmp_path / "ids.csv").read_text().split() == rows and later.tokens()["<d_2>"] == ["-3"]


@pytest.mark.parametrize(
    ("text", "coded"),
    [
        ("I read Tides by Bo Ek and Tides of May (Ann Lee).", "I read <a_1> and <a_3>."),
        ('["It", "Tides, Ann Lee"]', '["<a_2>", "<a_0>"]'),
        ("Read:\n- It\n2. Tides of May", "Read:\n- <a_2>\n2. <a_3>"),
        ("It is late. Tides by Ann Leeds", None),
        ("- Tides", None),
    ],
)
def test_only_what_surely_names_an_item_becomes_its_code(text, coded):
    items = [Item(str(number), list(texts), f"<a_{number}>") for number, texts in enumerate(BOOKS)]
    assert Rewriter(items).encoded(text) == (coded or text)


def test_codes_turn_back_into_titles_and_unknown_ones_are_noted():
    decoder = Decoder([Item("1", ["It", "Cy Oh"], "<a_1><b_2><c_3>"), Item("2", ["Or"], "<a_1><b_2><c_3><d_1>")])
    assert decoder.decoded("<a_1><b_2><c_3><d_1> <a_1><b_2><c_3><a_9>") == "Or It, Cy Oh<a_9>"
    assert decoder.unknown == {"<a_9>"}
