import re
from collections import Counter
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "app"


def test_no_class_name_means_two_things():
    texts = [path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py")]
    names = Counter(name for text in texts for name in re.findall(r"(?m)^class _?(\w+)", text))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []
