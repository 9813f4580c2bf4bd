import json

import numpy as np
import pandas as pd
import pytest
import torch

from pyg_sets.datasets import BadFilesError, DataWarning, Schema, limits, open_data, open_inputs

pytestmark = pytest.mark.filterwarnings("error::pyg_sets.datasets.DataWarning")

CLEAN = """bag,label,size,colour,count
01,yes,1.5,red,1000
2,no,-2.25,dark blue,2
01,yes,0.125,NA,3
1,no,,red,4
2,no,1234.5,,5
"""


def opened(source, **options):
    return open_data(source, **{"set_column": "bag", "test_fraction": 0} | options)


def contents(data):
    batch = data.train.batch(range(len(data.train)))
    return data.train.names, batch.x.tolist(), batch.y.tolist(), batch.ptr.tolist()


def test_a_clean_table(write):
    data = opened(write("t.csv", CLEAN))
    schema, (names, x, y, ptr) = data.schema, contents(data)
    assert (schema.kind, schema.task, schema.class_names) == (
        "bags",
        "classification",
        ("no", "yes"),
    )
    assert schema.feature_names == ("size", "colour=dark blue", "colour=NA", "colour=red", "count")
    assert (names, y, ptr) == (["01", "2", "1"], [1, 0, 0], [0, 2, 4, 5])
    sizes = np.array([1.5, 0.125, -2.25, 1234.5])
    assert [row[0] for row in x] == pytest.approx([*(sizes - sizes.mean()) / sizes.std(), 0])
    assert [row[1:4] for row in x] == [[0, 0, 1], [0, 1, 0], [1, 0, 0], [0, 0, 0], [0, 0, 1]]


GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": GERMAN,
    "grouped with points": GERMAN.replace("1234,5", "1.234,5").replace("1000", "1.000"),
    "grouped with commas": CLEAN.replace("1234.5", '"1,234.5"').replace("1000", '"1,000"'),
    "grouped with spaces": GERMAN.replace("1234,5", "1\u202f234,5").replace("1000", "1 000"),
    "quoted decimal commas": "\n".join(
        '"' + r.replace(";", '","') + '"' for r in GERMAN.splitlines()
    ),
    "empty rows": "\n\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
    "title": "Bags, as weighed\n\n" + CLEAN,
    "padded title": "Bags;;;;\nExported;2024;;;\n;;;;\n" + GERMAN,
    "sep line": "sep=;\n" + GERMAN,
    "other case": CLEAN.replace("bag,label,size,colour", "BAG,Label,Size,COLOUR"),
    "padded cells": CLEAN.replace(",", " , "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in rows": CLEAN.replace("\n", ",\n").replace("count,", "count"),
    "empty first column": "," + CLEAN.replace("\n", "\n,"),
    "named gaps": CLEAN.replace("no,,", "no,N/A,"),
    "label in another case": CLEAN.replace("01,yes,0.125", "01,YES,0.125"),
    "minus sign": CLEAN.replace("-", "−"),
    "label on one row": CLEAN.replace("01,yes,0.125", "01,,0.125"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it(write, form):
    clean, path = opened(write("clean.csv", CLEAN)), write("saved.csv", SAVED[form])
    assert contents(opened(path)) == contents(clean)
    assert contents(open_data(path, schema=clean.schema)) == contents(clean)


def test_frames_dicts_and_parquet(write, tmp_path):
    path = write("t.csv", CLEAN)
    frame = pd.read_csv(path, dtype={"bag": str}, keep_default_na=False, na_values=[""])
    frame.to_parquet(tmp_path / "t.parquet")
    sources = frame, frame.set_index("bag"), frame.convert_dtypes(), frame.to_dict("list")
    encoded = {name: frame[name].str.encode("utf-8") for name in ("bag", "colour")}
    frame.assign(**encoded).astype({"label": "category"}).to_parquet(tmp_path / "bytes.parquet")
    for source in (*sources, tmp_path / "t.parquet", tmp_path / "bytes.parquet"):
        assert contents(opened(source)) == contents(opened(path))


def test_a_row_of_totals_is_pointed_out(write):
    schema = opened(write("t.csv", CLEAN)).schema
    with pytest.warns(DataWarning, match="read the row 'Total' as a set"):
        assert len(open_inputs(write("new.csv", CLEAN + "Total,,1233.875,,1014"), schema)) == 4


def test_a_row_index_is_no_feature(write, tmp_path):
    pd.read_csv(write("t.csv", CLEAN), dtype=str).to_csv(tmp_path / "indexed.csv")
    with pytest.warns(DataWarning, match="row index"):
        assert opened(tmp_path / "indexed.csv").schema.feature_names[0] == "size"


def test_spellings_of_one_value_are_one_category():
    cities = ["Zürich", "Zu\u0308rich", "ZÜRICH", "Bern"]
    rows = {"bag": ["1.0", "2.0"] * 2, "label": "a", "city": cities, "gene": ["Aa", "aa"] * 2}
    with pytest.warns(DataWarning, match="merged 'ZÜRICH' in column 'city'"):
        data = opened(rows)
    assert data.schema.feature_names == ("city=Bern", "city=Zürich", "gene=Aa", "gene=aa")
    assert data.train.names == ["1", "2"] and data.train[0].x.tolist() == [[0, 1, 1, 0]] * 2


def test_no_header(write):
    path = write("t.data", "m1,0.5,7,1.\nm2,0.25,8,0.\nm1,1.5,9,1.\n")
    data = opened(path, set_column=1, label_column=-1)
    assert data.schema.class_names == ("0", "1") and data.train.sizes.tolist() == [2, 1]
    (alone,) = open_inputs(write("new.csv", "m2,0.25,8\n"), data.schema)
    assert torch.equal(alone.x, data.train[1].x)
    with pytest.raises(ValueError, match="no header and 2 columns, but the model's had 4"):
        open_inputs(write("short.csv", "m2,0.25\n"), data.schema)
    with pytest.raises(ValueError, match="no header, so give a number from 1 to 4"):
        opened(path)


def test_a_header_of_mostly_numbers(write):
    rows = "1,0,0.1,0.2,0.3\n2,1,0.2,0.3,0.5\n"
    columns = {"set_column": 1, "label_column": 2}
    data = opened(write("t.csv", "bag,label,400,410,420\n" + rows), **columns)
    assert data.schema.feature_names == ("400", "410", "420")
    path = write("u.csv", "bag,9,400,410,420\n" + rows)
    with pytest.raises(ValueError, match="--header or --no-header"):
        opened(path, **columns)
    assert [len(opened(path, header=h, **columns).train) for h in (True, False)] == [2, 3]


def test_numeric_class_names_stay_as_written(write):
    labels = ["007", "7", "7.0", "1.10", "1.1", "7.000e+00"]
    path = write("t.csv", "bag,label,v\n" + "".join(f"{i},{c},1\n" for i, c in enumerate(labels)))
    assert opened(path, task="classification").schema.class_names == ("007", "7", "1.1", "1.10")


def table(num_sets=20):
    random = np.random.default_rng(0)
    bags = random.permutation(np.arange(num_sets).repeat(3))
    columns = {"bag": bags, "label": bags % 2, "a": random.normal(size=len(bags)), "flat": 0.1}
    return pd.DataFrame(columns | {"time": 1.7e15 + np.arange(len(bags))})


def test_splits_keep_sets_whole_and_scaling_sees_only_training_rows():
    frame = table()
    data = open_data(frame, set_column="bag")
    assert data.test.labels.bincount().tolist() == [2, 2]
    assert {*data.train.sizes, *data.test.sizes} == {3}
    x = data.train.batch(range(16)).x
    assert x.mean(0).tolist() == pytest.approx([0, 0, 0], abs=0.03)
    assert x.std(0, correction=0).tolist() == pytest.approx([1, 0, 1], abs=1e-3)

    held = frame.bag.astype(str).isin(data.test.names)
    frame.loc[held, ["a", "flat"]] = 1e6
    changed = open_data(frame, set_column="bag")
    assert changed.schema.features == data.schema.features and not changed.test[0].x[:, 1].any()
    shuffled = open_data(frame.iloc[::-1, ::-1], schema=data.schema)
    assert sorted(shuffled.test.names) == sorted(data.test.names)
    assert len(open_data(frame.assign(a=-frame.a), schema=data.schema).test) == 20


def test_a_split_column():
    frame = table().assign(Split=lambda f: np.where(f.bag < 3, "Test", "train"))
    data = open_data(frame, set_column="bag")
    assert sorted(data.test.names) == ["0", "1", "2"] and data.schema.in_channels == 3
    frame.loc[frame.bag.idxmax(), "Split"] = "test"
    with pytest.raises(ValueError, match="never cuts a set"):
        open_data(frame, set_column="bag")


def test_prediction_matches_columns_by_name(write):
    data = opened(write("t.csv", CLEAN))
    schema = Schema.from_dict(json.loads(json.dumps(data.schema.to_dict())))
    path = write("new.csv", "Count,note,COLOUR,size,bag\n4,?,Red,,1\n")
    assert torch.equal(open_inputs(path, schema)[0].x, data.train[2].x)
    assert open_inputs([path, write("u.csv", CLEAN)], schema).names[0] == f"{path}:1"
    with pytest.warns(DataWarning, match="'7' in column 'colour' never came up"):
        new = open_inputs({"bag": [1], "count": [4], "colour": [7], "size": [1.0]}, schema)
    assert not new[0].x[:, 1:4].any()
    with pytest.raises(ValueError, match="lacks columns that the model reads: 'count'"):
        open_inputs(write("few.csv", "colour,size,bag\nred,1,1\nred,1,2\n"), schema)
    with pytest.raises(ValueError, match="line 2 has 'big' in column 'size'"):
        open_inputs(write("text.csv", "count,colour,size,bag\n4,red,big,1\n"), schema)


def test_regression():
    frame = table().assign(mass=lambda f: f.bag * 1000.5, age=lambda f: f.bag)
    data = opened(frame, label_column=["mass", "age"], ignore_columns="label")
    assert (data.schema.task, data.schema.target_names) == ("regression", ("mass", "age"))
    assert data.train.labels.std(0, correction=0).tolist() == pytest.approx([1, 1])
    expected = torch.tensor([[int(n) * 1000.5, int(n)] for n in data.train.names]).double()
    restored = data.schema.unscale_targets(data.train.labels)
    torch.testing.assert_close(restored, expected, atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match=r"20 different whole numbers .* give --task"):
        opened(frame, label_column="age")


def test_labels_for_each_element_and_coordinates():
    frame = table(4).assign(label=list("uvw") * 4, b=np.arange(12.0))
    with pytest.raises(
        ValueError, match=r"different values of 'label', '.' on row .* --task element"
    ):
        opened(frame)
    data = opened(frame, task="element", pos_columns=["a", "b"], features="time")
    assert (data.schema.kind, data.schema.feature_names) == ("clouds", ("a", "b", "time"))
    rows = frame[frame.bag == int(data.train.names[0])]
    assert [data.schema.class_names[i] for i in data.train[0].y] == rows.label.tolist()
    alone = open_inputs(rows.drop(columns="label"), data.schema)[0]
    assert torch.equal(alone.pos, data.train[0].pos) and torch.equal(alone.x, data.train[0].x)


def test_growing_appends_classes_columns_and_categories(write):
    old = opened(write("t.csv", CLEAN))
    more = "weight,bag,label,size,colour\n3,8,maybe,1.5,amber\n5,9,Yes,1.5,RED\n,7,no,1.5,red\n"
    new = open_data(write("more.csv", more), schema=old.schema, grow=True, features="weight")
    assert new.schema.class_names == ("no", "yes", "maybe")
    assert new.schema.features[:5] == old.schema.features
    assert new.schema.feature_names[5:] == ("colour=amber", "weight")
    assert new.schema.new_inputs(old.schema) == [5, 6]
    _, x, y, _ = contents(new)
    assert y == [2, 1, 0] and {row[0] for row in x} == {old.train[0].x[0, 0].item()}
    assert [row[3:] for row in x] == [[0, 0, 1, -1], [1, 0, 0, 1], [1, 0, 0, 0]]
    again = open_data(write("t.csv", CLEAN), schema=new.schema).train[0].x
    assert torch.equal(again[:, :5], old.train[0].x) and not again[:, 5:].any()


@pytest.mark.parametrize("task", ["classification", "element"])
def test_a_new_column_that_a_class_lacks_is_left_out(task):
    """Its presence would stand for the other classes, until that class comes with it too."""
    rows = {"bag": [1, 2, 3], "label": ["no", "YES", "maybe"], "size": [1, 2, 3]}
    schema = opened({"bag": [1, 2], "label": ["no", "yes"], "size": [1, 2]}, task=task).schema
    wider = rows | {"age": [None, 4, 5], "mass": [1, 2, 4]}
    with pytest.warns(DataWarning, match="left out column 'age', which no set of 'no' has"):
        assert open_data(wider, schema=schema, grow=True).schema.feature_names == ("size", "mass")
    only_new = {name: values[2:] for name, values in (rows | {"age": [3, 4, 5]}).items()}
    with pytest.warns(DataWarning, match="no set of 'no', 'yes' has"):
        assert open_data(only_new, schema=schema, grow=True).schema.feature_names == ("size",)


def test_ids_and_chosen_categories(monkeypatch):
    frame = table().assign(name=[f"row {i}" for i in range(60)], zone=lambda f: f.bag % 3)
    with pytest.warns(DataWarning, match="'name', whose text differs on most rows"):
        schema = opened(frame, categorical="zone").schema
    assert schema.feature_names[3:] == ("zone=0", "zone=1", "zone=2")
    monkeypatch.setattr(limits, "MAX_CATEGORIES", 50)
    with pytest.raises(ValueError, match="60 categories, past the limit of 50"):
        opened(frame, categorical="name")


def test_sets_without_a_label_can_be_skipped(write):
    path = write("t.csv", CLEAN.replace("\n1,no", "\n1,"))
    with pytest.raises(BadFilesError, match="set '1': its rows, from line 5, have no value"):
        opened(path)
    assert opened(path, skip_bad=True).train.names == ["01", "2"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("0.125", "0.1z5"), "line 4 has '0.1z5' in column 'size'"),
        (CLEAN.replace("0.125", "inf"), "line 4 has inf in column 'size'"),
        (CLEAN[:-4], "line 6 has 3 cells where others have 5"),
        (CLEAN.replace("dark blue", "dark, blue"), "line 3 has 6 cells"),
        (CLEAN.replace("red,1000", "red,1,000"), "line 2 has 6 cells"),
        (CLEAN.replace("dark", '"dark'), "line 6 has 4 cells"),
        (CLEAN.replace("bag,", ""), "header has fewer names"),
        (CLEAN.replace("count", "size"), "more than one column named 'size'"),
        (CLEAN.replace("\n1,no", "\n,no"), "line 5 has no set"),
        (CLEAN.replace("label", "kind"), "needs --label-column"),
        (CLEAN.replace("bag", "id"), "has no column 'bag': its columns are 'id'"),
        (CLEAN.replace("red", "rosé").encode("cp1252"), r"not UTF-8 text \(line 2\)"),
        ('bag,label,size\n1,a,"1,234"\n2,b,7\n', "line 2 has '1,234' .* decimals or thousands"),
        ("bag,label,size\n1,a,5 kg\n2,b,6 kg\n", "line 2 has '5 kg' in column 'size'"),
        ("bag,label,size\n1,1.5,1\n2,2.5,1\n3,oops,1\n", "line 4 has 'oops' in column 'label'"),
        ("bag,label,size\n", "has no rows"),
        ("", "has no rows"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_bad_tables_name_the_cause(write, text, cause):
    with pytest.raises(ValueError, match=f"t.csv: .*{cause}"):
        opened(write("t.csv", text))


def test_an_ambiguous_comma_takes_an_option(write):
    path = write("t.csv", 'bag,label,size\n1,a,"1,234"\n')
    assert [opened(path, decimal=d).schema.features[0].mean for d in ",."] == [1.234, 1234]


def test_the_training_tables_decimal_mark_settles_later_doubt(write):
    data = opened(write("t.csv", "bag;label;size\n1;a;1.000\n2;b;0,5\n"))
    schema = Schema.from_dict(data.schema.to_dict())
    for text in ("bag;size\n1;1.000\n", "bag,size\n1,1000.000\n"):
        assert torch.equal(open_inputs(write("new.csv", text), schema)[0].x, data.train[0].x)


@pytest.mark.parametrize(
    ("name", "set_column", "label_column", "bags", "rows", "columns"),
    [
        ("musk1.csv", 2, 1, [45, 47], 476, 166),
        ("clean1.data", 1, -1, [45, 47], 476, 166),
        ("elephant.csv", 2, 1, [100, 100], 1391, 230),
    ],
)
def test_real_bags(shared_data, name, set_column, label_column, bags, rows, columns):
    ids = 2 if name == "clean1.data" else None
    path = shared_data / "bags" / name
    data = opened(path, set_column=set_column, label_column=label_column, ignore_columns=ids)
    batch = data.train.batch(range(len(data.train)))
    assert batch.y.bincount().tolist() == bags and batch.x.shape == (rows, columns)
    assert batch.x.isfinite().all()
