"""The one loader: files, PIL images, arrays and tensors to upright RGB tensors."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard, TypeVar, Union

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from brgpu.errors import BrgpuError, ImageError
from brgpu.images.decode import Fit, Still, decoding, note_further_frames, opened
from brgpu.images.metadata import upright_size
from brgpu.images.raster import Raster, Size, cut, strips
from brgpu.images.video import Shot, frame_at, sample_frames
from brgpu.images.walk import File, find_images, is_video
from brgpu.storage.atomic import PathLike

#: A path (a hit is one), a PIL image, a (C, H, W) tensor, an (H, W, C) array or a `Crop`.
ImageLike = Union[PathLike, Image.Image, Tensor, np.ndarray[Any, Any], "Crop", "Photo"]
#: One image, or many. A path may be a folder, and a 4-D tensor or array is a batch.
ImagesLike = ImageLike | Iterable[ImageLike]

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Photo:
    """A loaded image.

    Attributes:
        pixels: (3, H, W) uint8 sRGB, upright, on the CPU. It may be smaller than the original.
        size: The (width, height) of the upright original, in pixels.
        path: The file that it came from, if any.
        drawn: Whether brgpu drew it, as it does contact sheets and photos with boxes.
    """

    pixels: Tensor
    size: Size
    path: str | None = None
    drawn: bool = False

    def to_pil(self) -> Image.Image:
        """Return the pixels as an RGB PIL image."""
        return Image.fromarray(self.pixels.permute(1, 2, 0).numpy())


@dataclass(frozen=True)
class Crop:
    """A rectangular part of an image, which can be used wherever an image can.

    The image is not read until the crop is used.

    Attributes:
        image: A path, a search hit, a PIL image, a (C, H, W) tensor, an (H, W, C) array or
            another crop.
        box: (x0, y0, x1, y1) in pixels of the upright original, counted from its top left corner.
            The corners are rounded to whole pixels and clipped to the image. As in a slice, x1
            and y1 are left out.

    Raises:
        BrgpuError: The box is not four finite numbers or, once it is used, holds no pixel.

    Example:
        >>> import brgpu, torch
        >>> from brgpu.images.load import load_image
        >>> image = torch.zeros(3, 100, 200)
        >>> load_image(brgpu.Crop(image, (150, 10, 250, 40))).size
        (50, 30)
    """

    image: ImageLike
    box: Sequence[float]

    def __post_init__(self) -> None:
        if len(self.box) != 4 or not all(math.isfinite(value) for value in self.box):
            raise BrgpuError(f"A crop is four numbers, x0, y0, x1 and y1, not {self.box}.")


@dataclass(frozen=True)
class Moment:
    """One frame of a video, which can be used wherever an image can.

    Attributes:
        path: The video file.
        time: The second at which a player shows the frame.
        shot: The stretch from one cut to the next that holds the frame, if that is known.
    """

    path: str
    time: float
    shot: Shot | None = field(default=None, compare=False, repr=False)

    def __fspath__(self) -> str:
        return self.path


def is_path(source: object) -> TypeGuard[PathLike]:
    """Whether `source` names a file or folder."""
    return isinstance(source, str | os.PathLike)


def is_still_file(source: object) -> TypeGuard[PathLike]:
    """Whether `source` is a whole file. A path with a `time`, such as a video hit, is one frame."""
    return is_path(source) and getattr(source, "time", None) is None


def is_whole_video(source: object) -> TypeGuard[PathLike]:
    """Whether `source` is a video file, and not one frame of it. A search hit never is."""
    return is_path(source) and not hasattr(source, "time") and is_video(os.fspath(source))


def _cropped(crop: Crop) -> Tensor:
    pixels = load_image(crop.image).pixels
    height, width = pixels.shape[1:]
    x0, y0, x1, y1 = (max(round(float(value)), 0) for value in crop.box)
    part = pixels[:, y0:y1, x0:x1]
    if not part.numel():
        raise BrgpuError(f"The crop {tuple(crop.box)} holds nothing of a {width}x{height} image.")
    return part


def _as_array(tensor: Tensor) -> NDArray[np.generic]:
    if tensor.is_meta or tensor.is_nested:
        raise BrgpuError(f"A {'meta' if tensor.is_meta else 'nested'} tensor is not an image.")
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    if tensor.is_floating_point():
        tensor = tensor.float()  # NumPy has no bfloat16
    return tensor.numpy(force=True)


def _from_array(source: Tensor | NDArray[np.generic]) -> Image.Image:
    is_tensor = isinstance(source, Tensor)
    values = _as_array(source) if isinstance(source, Tensor) else np.asarray(source)
    shape = values.shape
    if values.dtype.kind not in "buif":
        raise BrgpuError(f"An image holds real numbers, not {values.dtype}.")
    channels_come_first = values.ndim == 3 and shape[0] <= 4 and (is_tensor or shape[2] > 4)
    if channels_come_first:
        values = np.moveaxis(values, 0, -1)
    has_image_shape = values.ndim == 2 or (values.ndim == 3 and values.shape[2] <= 4)
    if not (values.size and has_image_shape):
        raise BrgpuError(f"An image has the shape (C, H, W), (H, W, C) or (H, W), not {shape}.")
    raster = Raster(np.atleast_3d(values))
    return raster.resized(raster.size)


def _from_memory(source: object) -> Still:
    """Take any image but a still's file: a PIL image, a video's frame, a crop or an array."""
    if isinstance(source, Image.Image):
        if not source.width * source.height:
            raise BrgpuError(f"An image of {source.width}x{source.height} pixels is empty.")
        name = getattr(source, "filename", None) or "The PIL image"
        try:
            return Still(source)
        except (OSError, ValueError) as error:
            raise ImageError(name, str(error)) from error
        except (AssertionError, AttributeError) as error:  # Pillow assumes that its file is open
            raise ImageError(name, "it was closed before it was loaded") from error
    if is_path(source):
        return Still(frame_at(os.fspath(source), source.time))  # type: ignore[union-attr]
    if isinstance(source, Crop):
        source = _cropped(source)
    if isinstance(source, Tensor | np.ndarray):
        return Still(_from_array(source))
    raise BrgpuError(
        f"An image is a path, PIL image, tensor or array, not {type(source).__name__}."
    )


def _to_tensor(image: Image.Image) -> Tensor:
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    for rows in strips(image.size):
        pixels[rows.start : rows.stop] = np.asarray(cut(image, rows))
    return torch.from_numpy(pixels).permute(2, 0, 1)


def photo_of(still: Still, path: str, fit: Fit | None) -> Photo:
    """Decode the open file at `path`, at the size that `fit` asks for."""
    pixels = _to_tensor(still.upright(fit))
    note_further_frames(path, still.image)
    return Photo(pixels, still.size, path, still.drawn)


def load_image(source: ImageLike, fit: Fit | None = None) -> Photo:
    """Load one image as a viewer shows it: upright, in sRGB, on a white page.

    Args:
        source: The image. A `Photo` is returned as it is.
        fit: Gives the wanted (width, height) for the upright original's, as `longest_side` does.
            Without it, the image keeps its size.

    Raises:
        ImageError: The file cannot be read.
        BrgpuError: `source` is not an image.
    """
    if isinstance(source, Photo):
        return source
    path = os.fspath(source) if is_path(source) else None
    if path is not None and is_still_file(source):
        with decoding(path) as still:
            return photo_of(still, path, fit)
    still = _from_memory(source)
    return Photo(_to_tensor(still.upright(fit)), still.size, path)


def image_size(source: ImageLike) -> Size:
    """Return the upright (width, height) in pixels. Of a file, only the header is read."""
    if is_still_file(source):
        with opened(os.fspath(source)) as image:
            return upright_size(image)
    return source.size if isinstance(source, Photo) else _from_memory(source).size


def longest_side(pixels: int, *, enlarge: bool = False, least: int = 1, multiple: int = 1) -> Fit:
    """Make a `Fit` that shrinks an image and keeps its proportions.

    Args:
        pixels: The greatest length of the longer side.
        enlarge: Whether a smaller image grows to that length.
        least: A side that would be shorter than this is stretched to it.
        multiple: Each side is then rounded to a multiple of this.
    """

    def fit(size: Size) -> Size:
        scale = pixels / max(size) if enlarge else min(1, pixels / max(size))
        width, height = (round(max(side * scale, least) / multiple) * multiple for side in size)
        return width, height

    return fit


def as_list(sources: Any) -> list[Any]:
    """Return one image or query, or many, as a list. A 4-D tensor or array is a batch."""
    if sources is None:
        return []
    if isinstance(sources, bytes | bytearray):  # not a list of numbers
        return [sources]
    if isinstance(sources, torch.utils.data.Dataset) and hasattr(sources, "boxes"):
        return [sources]  # its items are no images, and listing them would load every one
    if isinstance(sources, Tensor) and sources.layout != torch.strided and not sources.is_nested:
        sources = sources.to_dense()
    if isinstance(sources, Tensor | np.ndarray):
        return [sources] if sources.ndim in (0, 2, 3) else list(sources)
    return list(sources) if isinstance(sources, Iterable) and not is_path(sources) else [sources]


class InputImage(NamedTuple):
    """An image or a video among a caller's inputs.

    Attributes:
        source: The image or video, or why a file or subfolder cannot be read.
        in_folder: Whether it was found in a folder, and not named by the caller.
    """

    source: ImageLike | ImageError
    in_folder: bool


class InputPicture(NamedTuple):
    """A still image, or one sampled frame of a video.

    Attributes:
        source: What the caller knows it by: the input itself, or a `Moment` of the video.
        image: What to give `load_image`, or why there is nothing to load.
        skippable: Whether an error is reported and passed over, in place of being raised.
    """

    source: ImageLike | ImageError
    image: ImageLike | ImageError
    skippable: bool


def expand(sources: Any, *, video: bool = False) -> Iterator[InputImage]:
    """Yield the inputs in order, with each folder replaced by its images and, if asked, videos."""
    for source in sources if isinstance(sources, Iterator) else as_list(sources):
        if isinstance(source, str | Path) and not os.path.isfile(source):
            for found in find_images([source], video=video):
                yield InputImage(found.path if isinstance(found, File) else found, in_folder=True)
        else:
            yield InputImage(source, in_folder=False)


def pictures(source: ImageLike | ImageError, skippable: bool, fit: Fit) -> Iterator[InputPicture]:
    """Yield a still image as it is, or the sampled frames of a video at the size `fit` gives.

    The error of a video that breaks off is always skippable, so that its good part is not lost.
    """
    if not is_whole_video(source):
        yield InputPicture(source, source, skippable)
        return
    path = os.fspath(source)
    try:
        for frame in sample_frames(path):
            skippable = True
            photo = load_image(frame.image, fit)  # shrunk at once, since many frames wait together
            yield InputPicture(Moment(path, frame.time, frame.shot), photo, skippable)
    except ImageError as error:
        yield InputPicture(source, error, skippable)


def in_background(work: Callable[[T], U], items: Iterable[T]) -> Iterator[U | ImageError]:
    """`map` in threads, in order, a few items ahead. An `ImageError` is yielded, not raised."""

    def attempt(item: T) -> U | ImageError:
        try:
            return item if isinstance(item, ImageError) else work(item)
        except ImageError as error:
            return error

    # torchrun gives torch one thread a process, which could not keep a GPU fed.
    share = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 2**20))
    threads = min(max(torch.get_num_threads(), share), 16)
    pending: deque[Future[U | ImageError]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(attempt, item))
            if len(pending) > 8 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
