import pytest

from kvfence.semantic.meaning.language import is_comparable


@pytest.mark.parametrize(
    "text",
    ["How do I die in Skyrim?", "nginx reverse proxy", "What is the best café in Los Angeles?", "Flights to Las Vegas"],
)
def test_english_is_comparable(text):
    assert is_comparable(text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        " ?! ",
        "what " * 401,
        "¿Cómo bloqueo mi cuenta?",
        "Wie kann ich mein Konto sperren?",
        "Was ist die Hauptstadt von Frankreich?",
        "Quelle est la capitale de la France ?",
        "Come posso bloccare il mio account?",
        "Hoe kan ik mijn account blokkeren?",
        "Как заблокировать аккаунт?",
        "What does 锁定 mean?",
        "météo demain",
        "me\u0301te\u0301o demain",
    ],
)
def test_other_text_is_not(text):
    assert not is_comparable(text)
