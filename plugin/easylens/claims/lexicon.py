"""Word classes, for normalized text."""

import re

from easylens.results.study_findings import Side


def compile_words(words: str) -> re.Pattern[str]:
    """Return a pattern for any of `words`, which whitespace separates. `*` matches any letters, and `_` a space."""
    alternatives = "|".join(words.replace("*", "[a-z]*").split()).replace("_", " ")
    return re.compile(rf"(?<![a-z])(?:{alternatives})(?![a-z])")


NUMBER_WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"]
NUMBER_WORDS += ["twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"]
ORGANS = {
    "lung": compile_words("lungs? lunge* *pulmon* pulm(?:ao|oes) poumons? polmon* chest thora* 肺"),
    "brain": compile_words("brain head cerebr* intracranial h?emisp?[hf]* *hirn* [脑脳]"),
    "kidney": compile_words("kidneys? renal"),
    "liver": compile_words("liver hepatic"),
} | {organ: compile_words(f"{organ[:5]}*") for organ in ("breast", "ovary", "thyroid", "adrenal", "spleen", "pancreas")}
SYNONYMS = (
    compile_words("*nodul* *rundherd* *knoten [结結][节節]"),
    compile_words("*tum(?:ou?|eu)r* (?:neoplas|glio|meningiom|raumford)* mass(?:es|[ae])?(?!_effect) [肿腫][瘤瘍]"),
    compile_words("*infar[ckt]* strokes? ischa?em* 梗[死塞]"),
)
LESION_NOUN = compile_words("les(?:ion|ao|oes)* lasion* 病[灶变変]")
RELATED_NOUN = compile_words("*nodul* mass(?:es)?(?!_effect) tumou?rs? (?:opac|dens)it* shadows? spots? lumps? focus")
GENERIC_NOUN = compile_words("findings? abnormal* anomal* patholog* (?:any|no|some)thing *befund*")
SIDES: dict[Side, re.Pattern[str]] = {
    "left": compile_words(r"left* lt l[ul]l l(?=_lung|_side|$) lingular? link* gauches? [ie][zs]qui?erd* sinistr* 左"),
    "right": compile_words(r"right* rt r[uml]l r(?=_lung|_side|$) recht* droite?s? d[ei]re(?:ch|it)* destr[aeio] 右"),
}
NEGATION = compile_words("""no not non none nothing never neither nor cannot without absen* lack* free devoid negative
    unable fail* unlikely doubt* disagree insufficient rule[sd]?_out excluded resolved resolution_of disappeared gone
    hardly removed resected (?<![0-9.])0(?![0-9.]) kein* ohne nicht* nein pas aucun* sans sin ningun* ausen* nao
    nenhum* sem nessun* senza assen* geen niet ingen ikke nie brak bez yok [未無无没不] な[しい] ません ず нет не 없""")
NORMAL = compile_words("normal(?:es?)? clear clean unremarkable healthy spared intact unauffallig* 正常")
NON_ASSERTION = compile_words("""if whether would typically generally usually often common called defined_as can_be
    guidelines? fleischner criteria history indication (?:evaluat|assess|screen|check|look|search)*_for unknown unclear
    uncertain (?:difficult|impossible|hard)_to""")
EXISTENTIAL = compile_words("""there yes shows? has have see seen present* noted identified detected found visible
    demonstrat* reveals? contains? consistent suggest* suspicious possibl* probabl* represent* zeigt findet gibt hay
    observa* existe* 见 あり 認め""")
FILLER = compile_words("""a an the this these that what it its i you we me s is are was were be been do does can could
    of in on at to for within any all both either more than patients? scans? stud* exam* ct mri? images? slices? here
    provided side[ds]? parenchyma* evidence signs? appear* looks? seems? longer clearly definite* obvious* evident well
    apparent significant* focal acute find tell visuali[sz]ed observed affected located limits fields? impression value
    conclusion result status final answer overall entirely completely grossly correct es ein* der un[aeo]? um il l[ea]
    el o y t ha new gr[eo]wn? (?:in|de)creased shr[au]nk stable [有吗は] 是否 ますか""")
OTHER_SUBJECT = compile_words("""heart cardi(?!opulm)* ventric* atri* aort* arter* veins? vessels? vascul* trachea*
    airways? *diaphragm* stomach bon[ey]s? osseous ribs? spine vertebra* shoulder mediastin* hil[au][rm]? pleura* nodes?
    abdom* tissues? sinus* *effusions? *erguss fluid consolidat* pneumo* emphysema scar* fractur* o?edema ha?emorrhag*
    midline shift *pathy (?!diagn|progn|metast)*(?:os|it|as)is *megaly *cephalus tube thickness wall effect""")
UNVERIFIABLE_TOPICS = {
    "malignancy": compile_words("cancer* malign* benign* *carcinom* metasta* granulom* danger* serious worr* krebs 癌"),
    "follow_up": compile_words("follow_?up recommend* biops* surveillance surgery treat* management next pet prognos*"),
    "lobe": compile_words("lob(?:es?|ar|o|ulo) *lappen [lr][uml]l lingular? segment* apex apical territory [叶葉]"),
    "texture": compile_words("*solid *calcif* ground_glass spiculat* cavit* margins? texture enhanc* necro* shape"),
    "growth": compile_words("""gr[eo]w* changed? stable new prior previous* since (?:in|de)creas* shr[aiu]nk* chronic
        than_before"""),
}
CHANGES = {"new": "new", "grown": "gr[eo]wn?|increased", "shrunk": "shr[au]nk|decreased", "stable": "stable"}
CHANGES["resolved"] = r"^(?!.*\b(?:no|not|none|neither|nothing)\b).*\b(?:resolved|disappeared|gone)"


def find_organs(text: str) -> set[str]:
    return {organ for organ, pattern in ORGANS.items() if pattern.search(text.lower())}
