"""The lens step with a timeout on database lookups, since every request waits while the model's thread does."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from easylens.detection.image.base import ImageTokens
from easylens.errors import BankError, BankUnavailableError
from easylens.injection.step import LensStep, StepCache, StepResult
from easylens.injection.version_poller import VersionPoller


class StepRunner:
    """Runs the lens step behind a circuit breaker: after a lookup fails, none is tried until the bank responds."""

    def __init__(self, poller: VersionPoller, timeout_seconds: float) -> None:
        self._poller, self._timeout_seconds = poller, timeout_seconds
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="easylens-lookups")
        self._failure_time = 0.0
        self._failure_message = ""

    def check_bank_available(self) -> None:
        """Raise `BankUnavailableError` if the bank has not responded since the last failed lookup."""
        if self._poller.checked_at < self._failure_time:
            raise BankUnavailableError(self._failure_message)

    def run_step(self, step_cache: StepCache, images: Sequence[ImageTokens], device: torch.device) -> list[StepResult]:
        step = step_cache.get_step(device)
        if step_cache.version.lookup == "cached":
            return step.run(images)
        self.check_bank_available()
        return [self._run_with_timeout(step, image) for image in images]

    def _run_with_timeout(self, step: LensStep, image: ImageTokens) -> StepResult:
        future = self._executor.submit(_run_single_image, step, image)
        try:
            return future.result(self._timeout_seconds)
        except TimeoutError:
            future.cancel()
            self._failure_message = f"The bank didn't answer within {self._timeout_seconds:g} seconds (lookup_timeout)."
        except BankError as error:
            self._failure_message = str(error)
        self._failure_time = time.time()
        raise BankUnavailableError(self._failure_message)


@torch.inference_mode()
def _run_single_image(step: LensStep, image: ImageTokens) -> StepResult:
    return move_to_cpu(step.run([image])[0])


def move_to_cpu(result: StepResult) -> StepResult:
    """Return `result` with its tensor on the CPU, so that it can pass to another thread's stream or another process."""
    if result.rewritten_tokens is None:
        return result
    return result._replace(rewritten_tokens=result.rewritten_tokens.cpu())
