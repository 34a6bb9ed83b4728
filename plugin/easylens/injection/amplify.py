"""Interpolation of tagged tokens toward the bank's lesion tokens: equations 38 and 39."""

from torch import Tensor

from easylens.injection.tag import Tags
from easylens.numerics.tensors import compute_norms
from easylens.retrieval.tables import VectorTable
from easylens.settings import Settings


def amplify_tokens(
    tokens: Tensor, tags: Tags, supports: VectorTable, support_norms: Tensor, settings: Settings, clamp_step: bool
) -> Tensor:
    """Return the new values of the tagged tokens, as [tagged, width].

    Args:
        tokens: [patches, width], from the rewrite layer.
        tags: The patches to rewrite.
        supports: The bank's lesion tokens, stored as unit vectors.
        support_norms: [supports]: the original norms, which are restored in the blend.
        settings: The retrieval and interpolation settings.
        clamp_step: Whether to limit the interpolation weight to 1, so that no token overshoots its reference.
    """
    tagged_tokens = tokens.index_select(0, tags.patches).float()  # [tagged, width]
    prototype_filter = None if settings.all_supports else tags.prototypes
    support_rows, similarities = supports.find_nearest(tagged_tokens, settings.supports, prototype_filter)
    blend_weights = (similarities / (settings.retrieval_temperature * compute_norms(tagged_tokens))).softmax(1)
    references = supports.blend_vectors(support_rows, blend_weights * support_norms.take(support_rows))
    if not settings.residual:
        return references
    step_sizes = settings.strength * tags.weights[:, None]
    return tagged_tokens.lerp_(references, step_sizes.clamp(max=1) if clamp_step else step_sizes)
