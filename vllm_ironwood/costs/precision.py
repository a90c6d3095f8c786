"""Which precisions the expert kernel can give a model. The server and `ironwood plan` both come here."""

from dataclasses import replace

from vllm_ironwood.costs.experts import most_round_width
from vllm_ironwood.specs import Deployment, Precision

USUAL_PRECISION: Precision = "balanced"


def default_precision(deployment: Deployment) -> Precision:
    """For a deployment that is otherwise the same. The choice of kernels does not change it."""
    return "checkpoint" if why_not_usual(deployment) else USUAL_PRECISION


def why_not_usual(deployment: Deployment) -> str | None:
    """A sentence for the user, if the default is not the usual one."""
    obstacle = _obstacle(replace(deployment, precision=USUAL_PRECISION))
    return obstacle and f'This model\'s default precision is "checkpoint": {obstacle}'


def check_precision(deployment: Deployment) -> None:
    """Raise ValueError if its kernels cannot compute at its precision. The reference kernels can at any."""
    if deployment.uses_kernel("routed_experts") and (obstacle := _obstacle(deployment)):
        raise ValueError(
            f'Cannot serve this model at the precision "{deployment.precision}": {obstacle}. '
            'Leave the precision out, or use "checkpoint".'
        )


def _obstacle(deployment: Deployment) -> str | None:
    """A row of the intermediate has one FP8 scale, so all of the row must be computed in one round."""
    model = deployment.model
    with_draft = deployment.drafts > 0 and replace(deployment, model=model.draft_layer).fp8_activations
    if not model.experts or not (deployment.fp8_activations or with_draft):
        return None
    most = most_round_width(deployment.chip, hidden=model.hidden, widened_bytes=1)
    if model.experts.width <= most:
        return None
    return (
        f"its experts are {model.experts.width:,} wide, and with a hidden size of {model.hidden:,} the kernel can "
        f"round activations to FP8 only for experts up to {most:,} wide, which fit VMEM whole"
    )
