"""The launcher that runs `vllm serve` with the lens's options."""

import logging
import os
from argparse import Namespace
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from pydantic import ValidationError

from easylens.bank.bank import Bank
from easylens.bank.schema import Recipe
from easylens.errors import BankUnavailableError, EasyLensError, InputError
from easylens.serving.config_checks import check_release
from easylens.serving.families import Family, get_family
from easylens.serving.options import EXTENSION_KEY, ServerOptions

MIDDLEWARE_PATH = "easylens.serving.middleware.LensMiddleware"
LOOPBACK_HOST = "127.0.0.1"
logger = logging.getLogger("easylens")


def launch_server(
    options: ServerOptions,
    model: str | None,
    vllm_arguments: Sequence[str],
    edit_arguments: Callable[[Namespace], None],
) -> None:
    """Serve until stopped.

    Args:
        options: The lens's options.
        model: By default, the model in the bank's recipe.
        vllm_arguments: Passed on to `vllm serve`.
        edit_arguments: Called with the parsed arguments, after the lens's have been added.
    """
    recipe = load_recipe(options)
    if find_spec("vllm") is None:
        raise EasyLensError(
            "Serving a language model needs vLLM. In the EasyLens checkout, run: pip install '.[vllm]'. "
            "To scan studies without one, add --scan-only."
        )
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # as `vllm serve` does

    import vllm

    check_release(vllm.__version__)

    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.logger import configure_logging_from_args
    from vllm.platforms import current_platform

    if current_platform.is_unspecified():
        raise EasyLensError(
            "This build of vLLM finds no GPU that it can use. To serve on a CPU, install vLLM's CPU build; "
            "see docs/serving.md."
        )
    command = ServeSubcommand()
    args = parse_vllm_arguments(model or recipe.model, vllm_arguments)
    add_lens_arguments(args, options, recipe)
    edit_arguments(args)
    if args.nnodes == 1:  # bind the workers' own ports to loopback too
        os.environ.setdefault("VLLM_HOST_IP", LOOPBACK_HOST)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    configure_logging_from_args(args)
    command.validate(args)
    try:
        command.cmd(args)
    except ValidationError as error:  # pydantic wraps the errors that `check_config` raises
        cause = error.errors()[0].get("ctx", {}).get("error")
        raise cause if isinstance(cause, EasyLensError) else error from None


def parse_vllm_arguments(model: str, vllm_arguments: Sequence[str]) -> Namespace:
    """Return the arguments as `vllm serve` parses them, including any --config file."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm")
    ServeSubcommand().subparser_init(parser.add_subparsers())
    return parser.parse_args(["serve", model, *vllm_arguments])  # type: ignore[no-any-return]


def add_lens_arguments(args: Namespace, options: ServerOptions, recipe: Recipe) -> None:
    """Add the lens's model class, middleware, options and defaults to `args`, keeping the user's other values."""
    from vllm.platforms import current_platform

    from easylens.loading import ModelSource
    from easylens.numerics.tensors import get_dtype_name

    if getattr(args, "grpc", False) or args.headless:
        raise InputError("The lens can't be served with --grpc or --headless (it reports through the HTTP API).")
    source = ModelSource(args.model_tag, "cpu", trust_remote_code=args.trust_remote_code)
    if source.base != source.name:
        raise InputError(
            f"{source.name} is an adapter. Merge it into its model (peft's merge_and_unload) and pass that as --model. "
            f"If it doesn't change the vision encoder, serve {source.base} with --enable-lora --lora-modules."
        )
    family = get_family(source.backbone.config.model_type)
    args.dtype = select_dtype(args.dtype, recipe.dtype, list(map(get_dtype_name, current_platform.supported_dtypes)))
    _exclude_encoder_from_quantization(args, family)
    args.host = args.host or LOOPBACK_HOST
    args.hf_overrides = (args.hf_overrides or {}) | {"architectures": [family.lens_architecture]}
    args.additional_config = args.additional_config | {EXTENSION_KEY: options.model_dump()}
    # The first middleware is the innermost, so the lens edits a response before any compression.
    args.middleware = list(dict.fromkeys([MIDDLEWARE_PATH, *args.middleware]))


def select_dtype(requested_dtype: str, bank_dtype: str | None, supported_dtypes: Collection[str]) -> str:
    """Return the value of vLLM's --dtype. "auto" becomes the bank's dtype, or float32 on a GPU without bfloat16.

    On such a GPU, vLLM itself would choose or advise float16, in which Gemma overflows.
    """
    dtype = bank_dtype if requested_dtype == "auto" and bank_dtype else requested_dtype
    if dtype not in ("auto", "bfloat16") or "bfloat16" in supported_dtypes:
        return dtype
    if requested_dtype == "bfloat16":
        raise InputError("vLLM can't run --dtype bfloat16 on this GPU. Omit --dtype to serve in float32.")
    logger.warning(
        "vLLM can't run bfloat16 on this GPU, so the model is served in float32, which takes twice the memory. If it "
        "doesn't fit, pass --tensor-parallel-size, or use `easylens ask --quantise 4` without a server."
    )
    return "float32"


def _exclude_encoder_from_quantization(args: Namespace, family: Family) -> None:
    """Exclude the vision encoder from any quantization that vLLM applies while loading."""
    from vllm.config.quantization import resolve_quantization_config

    if quantization := resolve_quantization_config(args.quantization, args.quantization_config):
        ignored_layers = [*quantization.ignore, family.vision_encoder_pattern]
        args.quantization_config = replace(quantization, ignore=ignored_layers)


def load_recipe(options: ServerOptions) -> Recipe:
    """Return the bank's recipe. A missing bank or version raises here, before vLLM's slow start."""
    try:
        return _read_recipe(options.bank, options.version)
    except BankUnavailableError:
        mirror_directory = options.restart_from
        if options.lookup == "cached" and mirror_directory and Path(mirror_directory).exists():
            return _read_recipe(mirror_directory, options.version)
        raise


def _read_recipe(location: str, version: int | None) -> Recipe:
    with Bank.open(location) as bank:
        return bank.open_snapshot(version).description.recipe
