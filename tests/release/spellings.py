"""Text tables as people save them."""

HEADER = "name,label,energy,ok,caption"
LINES = ['007,3,0.25,true,"a cat, sitting"', "b,1200,-1234.5,false,café", "c,-5,8.5,true,owl", "d,0,0.125,false,bee"]
CLEAN = "".join(f"{line}\n" for line in [HEADER, *LINES])
GERMAN = (
    "name;label;energy;ok;caption\n007;3;0,25;TRUE;a cat, sitting\nb;1.200;-1.234,5;FALSE;café\n"
    "c;-5;8,5;TRUE;owl\nd;0;0,125;FALSE;bee\n"
)
JSON_LINES = (
    '{"name": "007", "label": 3, "energy": 0.25, "ok": true, "caption": "a cat, sitting"}\n'
    '{"label": 1200, "name": "b", "energy": -1234.5, "ok": false, "caption": "caf\\u00e9"}\n'
    '{"name": "c", "label": -5, "energy": 8.5, "ok": true, "caption": "owl"}\n'
    '{"name": "d", "label": 0, "energy": 1.25e-1, "ok": false, "caption": "bee"}\n'
)
BOM = "\ufeff"

# All of these hold the values of `clean.csv`.
SAME_VALUES = {
    "clean.csv": CLEAN,
    "upper_case.CSV": CLEAN,
    "bom.csv": BOM + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "bom_and_crlf.csv": BOM + CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "ctrl_z.csv": CLEAN + "\x1a",
    "no_last_newline.csv": CLEAN.strip(),
    "utf16_le.csv": (BOM + CLEAN).encode("utf-16-le"),
    "utf16_be.csv": (BOM + CLEAN).encode("utf-16-be"),
    "utf16_le_no_mark.csv": CLEAN.encode("utf-16-le"),
    "utf16_be_no_mark.csv": CLEAN.encode("utf-16-be"),
    "utf16_tabs.tsv": (BOM + GERMAN).replace(";", "\t").replace("\n", "\r\n").encode("utf-16-le"),
    "utf32.csv": (BOM + CLEAN).encode("utf-32-le"),
    "decimal_commas.csv": GERMAN,
    "sep_line.csv": "sep=;\n" + GERMAN,
    "tabs.tsv": GERMAN.replace(";", "\t"),
    "tabs.csv": GERMAN.replace(";", "\t"),
    "pipes.csv": GERMAN.replace(";", "|"),
    "thousands.csv": CLEAN.replace("1200", '"1,200"').replace("-1234.5", '"\u22121,234.5"'),
    "thousands_by_spaces.csv": GERMAN.replace("1.200", "1 200").replace("1.234", "1\u00a0234"),
    "thousands_by_apostrophes.csv": CLEAN.replace("1200", "1'200").replace("1234", "1\u2019234"),
    "exponents_and_signs.csv": CLEAN.replace("0.25", "2.5E-01").replace(",3,", ",+3,").replace("0.125", ".125"),
    "title.csv": "Labels of run 7\n\n" + CLEAN,
    "title_from_a_spreadsheet.csv": "Labels,,,,\n,,,,\n" + CLEAN + ",,,,\n",
    "comments.csv": "# made by hand, twice\n# rows: 4\n" + CLEAN,
    "header_from_savetxt.csv": "# " + CLEAN,
    "blank_rows.csv": "\n" + CLEAN.replace("\n", "\n\n   \n"),
    "spaces.csv": CLEAN.replace(",", " , ").replace("cat ,  s", "cat, s"),
    "repeated_header.csv": CLEAN.replace("\nc,", f"\n{HEADER}\nc,"),
    "pandas_index.csv": f",{HEADER}\n" + "".join(f"{row},{line}\n" for row, line in enumerate(LINES)),
    "empty_last_column.csv": CLEAN.replace("\n", ",\n"),
    "clean.jsonl": JSON_LINES,
    "clean.ndjson": JSON_LINES,
    "bom_and_blank_lines.jsonl": BOM + JSON_LINES.replace("\n", "\r\n\r\n"),
    "utf16.jsonl": (BOM + JSON_LINES).encode("utf-16-le"),
}

_MISSING = ["", "NA", "NaN", "n/a", "#N/A", "<NA>", "null", "None", "-", "\\N", "#DIV/0!", "#VALUE!", "#REF!"]
OTHER_VALUES = {
    "missing_floats.csv": "y,z\n0.5,a\ninf,b\n-Infinity,c\n" + "".join(f"{cell},d\n" for cell in _MISSING),
    "big_integers.csv": "fits,beyond\n" + "".join(f"{2**63 - 1 - row},{10**20 + row}\n" for row in range(4)),
    "big_integers.jsonl": "".join(
        f'{{"fits": {2**63 - row}, "beyond": {2**64 - row}, "meta": {{"hash": {2**63 + row}}}, "far": 1e30}}\n'
        for row in range(1, 5)
    ),
    "leading_zeros_and_dates.csv": "code,day\n" + "".join(f"00{row},2024-01-0{row}\n" for row in range(1, 5)),
    "word_among_numbers.csv": "y,z\n1,a\n2,b\n3,c\nabout 4,d\n",
    "quotes.csv": 'text,n\n"two\nlines, ""quoted""",1\n5" disk,2\n"",3\nplain,4\n',
    "no_quoting.tsv": 'text\tn\n"Hi," he said\t1\nplain\t2\nmore\t3\nlast\t4\n',
    "numbered_columns.csv": "0,1\n0,1\n2,3\n4,5\n6,7\n",
    "one_column.csv": "label\n3\n1\n4\n1\n",
    "nested.jsonl": "".join(
        f'{{"a": {{"b": {row}}}, "v": [1, {row}], "day": "2024-01-02", "tags": ["x"], "f": {number}}}\n'
        for row, number in enumerate(["1e3", "Infinity", "NaN", "null"])
    ),
}

# These need more than a path.
OTHER_FILES = {
    "missing_integers.csv": "label,z\n1,a\n,b\n3,c\n4,d\nNA,e\n6,f\n",
    "parts/a.csv": "y,z\n1,a\n2,b\n",
    "parts/b.csv": "z,y\nc,2.5\nd,4\n",
}


def write_spellings(folder):
    for name, content in (SAME_VALUES | OTHER_VALUES | OTHER_FILES).items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
