"""The paper's method against its oracle."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from easylens.backbones.encoder import Encoder
from easylens.bank.bank import Bank
from easylens.bank.schema import Content, Description, Points, Recipe
from easylens.detection.image.base import ImageTokens
from easylens.injection.step import StepCache
from easylens.loading import ModelSource
from easylens.settings import Settings
from easylens_indexer.building import index
from easylens_indexer.cases import read_cases
from easylens_indexer.features.occupancy import compute_occupancy
from easylens_indexer.options import IndexOptions
from easylens_indexer.versions.publish import publish_version
from easylens_migrations import open_or_create_bank
from method import oracle
from qdrant_server import reserve_bank_url
from spots import write_cases

WIDTH = 12
VARIANTS = [
    {},
    {"supports": 1, "peak_kernel": 1, "seeds": 200},  # the equations exactly as printed
    {"top_m": 3, "temperature": 0.2, "morphology_weight": 0.5, "strength": 0.75, "seeds": 100},
    {"min_support": 0.6, "all_supports": True, "supports": 5},
    {"morphology": False},
    {"residual": False, "token_budget": 900},
]


def normalize_rows(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def generate_bank_arrays(generator, grid):
    prototypes = normalize_rows(generator.normal(size=(4, WIDTH)))
    normals = [
        normalize_rows(generator.normal(size=(generator.integers(1, 5), WIDTH))) for _ in range(grid[0] * grid[1])
    ]
    supports = [7 * generator.normal(size=(generator.integers(1, 90), WIDTH)).astype(np.float32) for _ in prototypes]
    priors = generator.uniform(-0.5, 1, (4, 5, 5)).clip(min=0).astype(np.float32)
    priors[:, 2, 2] = 1
    return prototypes, normals, supports, priors


def build_content(grid, prototypes, normals, supports, priors):
    def get_group_indices(groups):
        return np.repeat(np.arange(len(groups)), [len(group) for group in groups])

    placeholders = {
        "model": "none",
        "family": "none",
        "fingerprint": {},
        "preprocessing": {},
        "window": None,
        "indexing_options": {},
    }
    recipe = Recipe(method="paper", grid=grid, width=WIDTH, rewrite_layer=1, score_layers=(1,), **placeholders)
    support_tokens = np.concatenate(supports)
    tables = {
        "prototypes": Points(prototypes, {"finding": np.zeros(4, np.int64)}, "finding"),
        "normals": Points(np.concatenate(normals), {"patch": get_group_indices(normals)}, "patch"),
        "supports": Points(
            normalize_rows(support_tokens),
            {"prototype": get_group_indices(supports), "length": np.linalg.norm(support_tokens, axis=1)},
            "prototype",
        ),
    }
    description = Description(
        recipe=recipe, findings=("",), case_count=1, image_count=1, patient_count=1, fitted_case_count=1
    )
    return Content(description, {"morphology": {"priors": priors}}, tables)


@pytest.fixture(params=["directory", "server"])
def bank(request, tmp_path):
    if request.param == "directory":
        with open_or_create_bank(tmp_path / "bank") as opened:
            yield opened
    else:
        with reserve_bank_url() as url, open_or_create_bank(url) as opened:
            yield opened


@pytest.mark.parametrize(("seed", "grid"), [(0, (9, 12)), (1, (18, 16))])
def test_both_lookups_match_paper_equations(bank, seed, grid):
    generator = np.random.default_rng(seed)
    parts = generate_bank_arrays(generator, grid)
    publish_version(bank, "index", lambda base, state: build_content(grid, *parts))
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    caches = [StepCache(bank.open_snapshot(), lookup) for lookup in ("database", "cached")]
    for variant in VARIANTS:
        settings, tokens = Settings(**variant), 7 * generator.normal(size=(grid[0] * grid[1], WIDTH)).astype(np.float32)
        scores, enhanced, changed = oracle.enhance_tokens(tokens.astype(np.float64), grid, *parts, settings)
        for device in map(torch.device, devices):
            for step_cache in caches:
                image = ImageTokens({1: torch.tensor(tokens, device=device)}, grid, settings, 1)
                ((scan, rewritten),) = step_cache.get_step(device).run([image])
                np.testing.assert_allclose(scan.heat.ravel(), scores, atol=1e-5)
                assert list(scan.edited) == changed
                np.testing.assert_allclose(rewritten.cpu(), enhanced[changed], atol=1e-3)


def test_indexer_matches_paper_equations(tiny_model, tmp_path):
    cases = read_cases(write_cases(tmp_path, 14, healthy_count=2, size=(120, 72)))
    source = ModelSource(str(tiny_model()), "cpu", "float32")
    options = IndexOptions(method="paper", lesion_prototypes=3, normal_prototypes=2, occupancy=0.1, sample=10)
    index(tmp_path / "bank", cases, source, options=options)
    content = Bank.open(tmp_path / "bank").open_snapshot().read_content()

    encoder, images = Encoder(source.load(), source.backbone), []
    for labeled in (labeled for case in cases for labeled in case.slices()):
        tokens, grid = encoder.encode(source.backbone.prepare(labeled.image), [1])
        occupancy = oracle.compute_occupancy(labeled.masks.get("bright spot", np.zeros((1, 1))), grid)
        images.append((tokens[1].view(*grid, -1).double().numpy(), set(map(tuple, np.argwhere(occupancy > 0.1)))))

    prototypes, stored = content.points["prototypes"], content.points["supports"]
    supports, priors = oracle.build_supports_and_priors([image for image in images if image[1]], prototypes.vectors, 5)
    assert len(prototypes) == 3
    assert prototypes.columns["count"].sum() == 14
    np.testing.assert_allclose(content.arrays["morphology"]["priors"], priors, atol=1e-6)
    for k, expected in enumerate(supports):
        actual = (stored.vectors * stored.columns["length"][:, None])[stored.columns["prototype"] == k]
        np.testing.assert_allclose(np.sort(actual, 0), np.sort(expected, 0), atol=1e-4)

    normals = content.points["normals"]
    for patch, position in enumerate(np.ndindex(*grid)):  # equations 22 to 24: each prototype is its members' mean
        normal_tokens = normalize_rows(
            np.array([tokens[position] for tokens, lesion in images if position not in lesion])
        )
        is_at_patch = normals.columns["patch"] == patch
        members = (normal_tokens @ content.arrays["centres"]["centres"][patch].T.astype(np.float32)).argmax(1)
        assert normals.columns["count"][is_at_patch].tolist() == np.bincount(members).tolist()
        means = [normalize_rows(normal_tokens[members == k].sum(0)) for k in set(members)]
        np.testing.assert_allclose(normals.vectors[is_at_patch], means, atol=1e-3)


@given(
    st.integers(0, 999),
    st.tuples(st.integers(1, 40), st.integers(1, 40)),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
)
def test_compute_occupancy_matches_oracle_for_any_shape(seed, size, grid):
    mask = np.random.default_rng(seed).random(size) < 0.05
    expected, actual = oracle.compute_occupancy(mask, grid), compute_occupancy(mask, grid)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert np.array_equal(actual > 0, expected > 0)


def test_compute_occupancy_follows_crop_and_padding():
    mask = np.zeros((40, 80), bool)
    mask[5, 25] = mask[5, 2] = True
    assert np.argwhere(compute_occupancy(mask, (4, 4), (0.25, 0, 0.75, 1))).tolist() == [[0, 0]]
    assert np.argwhere(compute_occupancy(mask, (4, 4), (0, -0.5, 1, 1.5))).tolist() == [[1, 0], [1, 1]]
