"""SDXL's noise schedules: what a checkpoint says about its own, choosing a scheduler, and setting its steps."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from ..defaults import PREDICTIONS, SCHEDULERS, SPACINGS
from ..errors import UserError, one_line

# An EDM model has sigmas and no betas, and takes another kind of timestep.
FOR_EDM = {
    "EulerDiscreteScheduler": "EDMEulerScheduler",
    "DPMSolverMultistepScheduler": "EDMDPMSolverMultistepScheduler",
}
MULTISTEP = "multistep"  # --solver's name for whichever suits the model
A1111_NAMES = {"EulerDiscrete": "Euler", "EulerAncestralDiscrete": "Euler a", "HeunDiscrete": "Heun"}
A1111_NAMES |= {"DPMSolverMultistep": "DPM++ 2M", "DPMSolverSinglestep": "DPM++", "UniPCMultistep": "UniPC"}


def apply_file_settings(pipe: Any, path: str | Path) -> None:
    """Applies the markers of a single-file checkpoint, which diffusers ignores. They are ComfyUI's convention."""
    import diffusers

    with safe_open(path, "pt") as file:
        keys = set(file.keys())
        if {"edm_mean", "edm_std"} <= keys:  # Playground 2.5
            pipe.scheduler = diffusers.EDMDPMSolverMultistepScheduler(sigma_min=0.002, sigma_max=80.0, sigma_data=0.5)
            if type(pipe.vae).__name__ != "AutoencoderKL":
                raise UserError(f"'{path}' normalises its latents in its own way: leave out --vae, or give a full one")
            mean, std = (file.get_tensor(key).flatten().tolist() for key in ("edm_mean", "edm_std"))
            pipe.vae.register_to_config(latents_mean=mean, latents_std=std, scaling_factor=0.5)
        elif "edm_vpred.sigma_max" in keys:  # CosXL
            ends = [end for end in ("sigma_min", "sigma_max") if f"edm_vpred.{end}" in keys]
            config = {end: float(file.get_tensor(f"edm_vpred.{end}")) for end in ends}
            how = {"sigma_data": 1.0, "prediction_type": "v_prediction", "sigma_schedule": "exponential"}
            pipe.scheduler = diffusers.EDMEulerScheduler(**config, **how)
        elif "v_pred" in keys or (file.metadata() or {}).get("modelspec.prediction_type") == "v":
            # Zero terminal SNR is of use only if the first step is the last that was trained (arXiv 2305.08891).
            zero = {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"} if "ztsnr" in keys else {}
            pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, prediction_type="v_prediction", **zero)


def _is_edm(scheduler: Any) -> bool:
    return type(scheduler).__name__.startswith("EDM")


def _class_and_settings(own: Any, name: str) -> tuple[Any, dict[str, Any]]:
    import diffusers

    if name not in SCHEDULERS:
        raise UserError(f"the scheduler must be one of {', '.join(SCHEDULERS)}, not {name!r}")
    kind, settings = SCHEDULERS[name]
    if _is_edm(own) and kind not in FOR_EDM:
        raise UserError(f"--scheduler {name} can't sample an EDM model: use euler, dpmpp_2m or dpmpp_2m_sde")
    return getattr(diffusers, FOR_EDM[kind] if _is_edm(own) else kind), dict(settings)


def choose_scheduler(
    own: Any, name: str | None, karras: bool, spacing: str | None = None, prediction: str | None = None
) -> Any:
    """Returns the scheduler `name`, or by default the model's `own` kind, on the model's noise schedule."""
    if spacing not in (None, *SPACINGS) or prediction not in (None, *PREDICTIONS):
        raise UserError(f"spacing must be one of {', '.join(SPACINGS)}, and prediction of {', '.join(PREDICTIONS)}")
    # At zero terminal SNR, an epsilon prediction would be divided by 0.
    zero_snr = bool(own.config.get("rescale_betas_zero_snr")) and prediction != "epsilon"
    if name == MULTISTEP:
        name = "dpmpp_2m" if _is_edm(own) else "unipc"
        if not (karras or _is_edm(own)):  # trailing does as well as Karras sigmas, and --strength keeps its meaning
            spacing = spacing or "trailing"
    kind, settings = _class_and_settings(own, name) if name else (type(own), {})
    keys = kind._get_init_keys(kind)
    karras_key, karras_value = ("sigma_schedule", "karras") if _is_edm(own) else ("use_karras_sigmas", True)
    asked = {
        karras_key: karras_value if karras else None,
        "timestep_spacing": spacing,
        "prediction_type": PREDICTIONS.get(prediction or ""),
        "rescale_betas_zero_snr": zero_snr or None,
    }
    lacks = {
        "use_karras_sigmas": "no Karras sigmas",
        "timestep_spacing": "no --spacing",
        "rescale_betas_zero_snr": "no zero terminal SNR, which this model needs",
    }
    for key, value in asked.items():
        unsupported = key not in keys or (key == "timestep_spacing" and "original_inference_steps" in keys)
        if value is not None and unsupported:
            raise UserError(f"{kind.__name__} has {lacks[key]}: use another --scheduler, such as dpmpp_2m")
    settings |= {key: value for key, value in asked.items() if value is not None}
    if "rescale_betas_zero_snr" in keys:
        settings["rescale_betas_zero_snr"] = zero_snr
    if karras and spacing:
        raise UserError("--karras places the steps itself: leave out --spacing")
    config = {key: value for key, value in own.config.items() if key in keys or key.startswith("_")}
    return kind.from_config(config, **settings)


def for_refiner(base: Any, own: Any) -> Any:
    """Returns a scheduler for the refiner with the base model's steps, so that both agree on the noise handed over."""
    if _is_edm(base) or base.config.get("rescale_betas_zero_snr"):
        raise UserError("this model's noise schedule is not the refiner's: leave out --refiner")
    return base.from_config(base.config, prediction_type=own.config.prediction_type)


def sampler_name(scheduler: Any) -> str:
    """Returns the scheduler's name in A1111, or its class's name if it has none there."""
    kind = type(scheduler).__name__.removesuffix("Scheduler")
    sde = " SDE" * ("sde" in scheduler.config.get("algorithm_type", "") and "DPM" in kind)
    return A1111_NAMES.get(kind, kind) + sde + " Karras" * bool(scheduler.config.get("use_karras_sigmas"))


def adds_noise(scheduler: Any) -> bool:
    """Returns whether each step draws fresh noise."""
    name = type(scheduler).__name__.lower()
    name += scheduler.config.get("algorithm_type", "") if "dpm" in name else ""
    return any(word in name for word in ("ancestral", "sde", "ddpm", "lcm", "tcd"))


def follows_a_trend(scheduler: Any, eta: float) -> bool:
    """Returns whether an evaluation can be extrapolated from earlier ones: no fresh noise, and no timestep twice."""
    return not (adds_noise(scheduler) or eta or scheduler.order > 1)


def set_steps(scheduler: Any, steps: int, timesteps: Sequence[int] | None, sigmas: Sequence[float] | None) -> int:
    """Sets the steps, and returns their number. They stay on the host, so reading them never waits for the GPU."""
    trained = scheduler.config.num_train_timesteps
    custom = {"timesteps": timesteps, "sigmas": sigmas}
    given = {name: list(values) for name, values in custom.items() if values is not None}
    if not given and not 1 <= steps < trained:
        raise UserError(f"--steps must be between 1 and {trained - 1}")
    for name, values in given.items():
        if name not in inspect.signature(scheduler.set_timesteps).parameters:
            raise UserError(f"{type(scheduler).__name__} takes no {name}: use --scheduler euler or lcm")
        if not values or values[-1] < 0 or any(a <= b for a, b in zip(values, values[1:])):  # noqa: RUF007
            raise UserError(f"the {name} must fall from first to last, not {values}")
    if given.get("timesteps", [0])[0] >= trained:
        raise UserError(f"--timesteps must be below {trained}")
    try:
        scheduler.set_timesteps(None if given else steps, **given)
    except ValueError as error:
        raise UserError(f"{type(scheduler).__name__} can't take these steps: {one_line(error)}") from error
    return (len(scheduler.timesteps) + scheduler.order - 1) // scheduler.order if given else steps


def part_of_schedule(scheduler: Any, steps: int, strength: float, start: float | None, end: float | None) -> Tensor:
    """Returns the timesteps that run, as diffusers counts them. `start` and `end` are shares of the trained ones."""
    timesteps = scheduler.timesteps
    trained = scheduler.config.num_train_timesteps
    if not 0 <= (start or 0) < (end or 1) <= 1:
        raise UserError(f"denoising_start and denoising_end must rise within 0 to 1, not {start} and {end}")
    if (start or end) and _is_edm(scheduler):
        raise UserError("an EDM model has no timesteps at which a refiner could take over")
    first = (steps - int(steps * strength)) * scheduler.order
    if start:
        left = int((timesteps < round(trained - start * trained)).sum())
        first = len(timesteps) - left - (scheduler.order == 2 and left % 2 == 0)  # never split a step of Heun's
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(first)
    timesteps = timesteps[first:]
    if end and end < 1:
        timesteps = timesteps[timesteps >= round(trained - end * trained)]
    if not (len(timesteps) and 0 <= strength <= 1):
        cause = "--refine-at" if start or (end and first < len(scheduler.timesteps)) else "--strength"
        raise UserError(f"{cause} must be at most 1 and leave at least one of {steps} steps")
    return timesteps
