"""Lines as people write them."""

import dataclasses
import random

import pytest

import tests.outside_model  # noqa: F401
from nmt_jax import Translator, UserError
from nmt_jax.data.glossary import Glossary, read_glossary
from nmt_jax.data.prose import visible
from nmt_jax.evaluation import share_kept
from tests.tiny import random_bundle, toy_splits

SENTENCES = ["Tengo hambre.", "¿Dónde está el Sr. García?", "¡Ven aquí!", "No tengo mucho dinero."]
TOY = [pair.source for pair in toy_splits().dev[:4]]


@pytest.fixture(scope="module")
def builtin():
    """With one batch shape for short sentences."""
    translator = Translator.load("builtin:es-en")
    [bundle] = translator.bundles
    config = bundle.config.update({"decode.batch_size": 1})
    return Translator(dataclasses.replace(bundle, config=config))


@pytest.fixture(scope="module")
def toy(toy_workdir):
    return Translator.load(toy_workdir)


def generated(count, seed=0):
    rng = random.Random(seed)

    def span():
        n, word = rng.randrange(10 ** rng.randint(1, 7)), "".join(rng.choices("bcdkqxz", k=4))
        kinds = f"{n} {n}-{n % 97} https://{word}.org/{n} {word}@{word}.es {{{word}}} %s `{word}`"
        return rng.choice([*kinds.split(), "😀", f"<i>{rng.choice(['gato', 'hoy'])}</i>"])

    frames = "Mi número es {}.", "Dame {} y {} ahora.", "{} está en la casa", "¿Has visto ({})?"
    return [rng.choice(frames).format(span(), span()) for _ in range(count)]


def test_a_paragraph_is_its_sentences_with_their_spacing(builtin):
    alone = [found[0] for found in builtin.stream(SENTENCES)]
    line, form = "{}  {} {}\t{}".format(*SENTENCES), "{}  {} {}\t{}"
    [[best, second]] = builtin.translate_nbest([line], 2, attention=True, alignment=True)
    assert best.text == form.format(*(x.text for x in alone)) != second.text
    assert second.score < best.score == pytest.approx(sum(x.score for x in alone), abs=1e-3)
    assert best.attention.shape == (len(best.pieces), len(best.source_pieces))
    assert (line.split().index("dinero."), len(best.text.split()) - 1) in best.alignment


def test_a_line_past_the_limit_loses_nothing(builtin, caplog):
    many, endless = builtin.translate(["Tengo hambre. " * 350, "el gato y " * 20], batch_size=64)
    assert many == " ".join(builtin.translate(["Tengo hambre."]) * 350) and not caplog.text
    assert len(endless.split()) > 30


def test_a_trained_model_does_not_split_but_warns_once(toy, caplog):
    toy.translate(TOY)
    assert not caplog.text
    line = " ".join(TOY)
    assert toy.translate([line, line])[0] != " ".join(toy.translate(TOY))
    assert caplog.text.count("Pass --split_sentences") == 1
    assert toy.translate([line], split_sentences=True, source_language="es") == [
        " ".join(toy.translate(TOY))
    ]


@pytest.mark.parametrize(
    ("source", "translation"),
    [
        ("Mi número es 555-0142.", "My number is 555-0142."),
        ("¿DÓNDE ESTÁ LA ESTACIÓN?", "WHERE IS THE STATION?"),
        ("¿Dónde Está La Estación?", "Where is the station?"),
        ("¿Dónde está la esta\u00adción?", "Where is the station?"),
        ("Kowalczyk vive en Szczecin.", "Kowalczyk lives in Szczecin."),
        ("Enséñeme otra cámara.", "Show me another camera."),
        ("<p>El <b>gato</b> es negro 😀.</p>", "<p>The <b>cat</b> is black 😀.</p>"),
        *((x, x) for x in ("42", "...", "😀 <br>", "https://example.org", "{a}: 3 €")),
    ],
)
def test_what_is_written_keeps_its_meaning(builtin, source, translation):
    assert builtin.translate([source]) == [translation]


def test_joiners_that_carry_meaning_stay():
    for text in ("می\u200cخواهم", "👨\u200d👩\u200d👧", "ខ្ញុំ\u200bទៅ", "क्\u200dष"):
        assert visible(text) == text
    assert visible("\u200bca\u200dsa\u200e \u2060sí") == "casa sí"


def test_the_built_in_model_keeps_every_span(builtin):
    sources = generated(100)
    assert share_kept(sources, builtin.translate(sources)) == 100
    assert share_kept(sources, builtin.translate(sources, keep_verbatim=False)) < 50


@pytest.mark.parametrize(
    ("architecture", "kind"), [("cs224n", "word"), ("gnmt", "char"), ("bag", "wordpiece")]
)
def test_any_model_keeps_every_span_and_term(architecture, kind):
    translator, sources = Translator(random_bundle(architecture, kind)), generated(8, seed=1)
    search = {"keep_verbatim": True, "glossary": {"casa": "Ωmega home"}, "max_length": 6}
    found = translator.translate([*sources, "La casa."], beam_size=2, **search)
    assert share_kept(sources, found[:-1]) == 100 and found[-1].count("Ωmega home") == 1


def test_a_glossary_replaces_a_term_in_its_place(builtin):
    glossary = {"banco": "credit union", "estación": "stop", "estación de tren": "depot"}
    sources = ["El banco está cerrado.", "La estación de tren es grande.", "Tengo hambre."]
    found = builtin.translate(sources, glossary=glossary)
    assert found == ["The credit union is closed.", "The depot is big.", "I'm hungry."]


def test_a_term_matches_whole_words_and_its_own_capitals():
    glossary = Glossary({"sol": "sun", "Rosa": "Rose", "C++": "C++", "猫": "cat"})
    text = "Sol, solo rosa ROSA en C++ 我的猫很"
    assert [text[a:b] for a, b, _ in glossary.find(text)] == ["Sol", "ROSA", "C++", "猫"]


def test_a_glossary_as_a_spreadsheet_saves_it(tmp_path):
    path = tmp_path / "terms.tsv"
    path.write_text('\ufeffa \tb\tnote\r\n\t\r\n"c, d"\t"5"" disk"\r\na\tb', "utf-8")
    assert read_glossary(path) == {"a": "b", "c, d": '5" disk'}
    for content, message in (("a,b", "Line 1"), ("a\t\tb", "Line 1"), ("a\tb\na\tc", "repeats")):
        path.write_text(content)
        with pytest.raises(UserError, match=message):
            read_glossary(path)


def test_a_prefix_is_forced_and_scored(builtin):
    [forced], [free] = builtin.stream(["Tengo hambre."] * 2, prefixes=["I am very", ""])
    assert (forced.text, free.text) == ("I am very hungry.", "I'm hungry.")
    assert [forced.log_prob] == pytest.approx(builtin.score(SENTENCES[:1], [forced.text]), abs=0.05)
    with pytest.raises(UserError, match="prefixes has 0"):
        builtin.translate(SENTENCES, prefixes=[])
