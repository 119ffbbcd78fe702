"""Sound as a model takes it: a waveform, a spectrum or mel bands, with time on the first axis."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
from msgspec import Struct

from narrowcast.errors import InputError
from narrowcast.storage.tensor import Array
from narrowcast.verify.workloads import graph_hints
from narrowcast.verify.workloads.folder import PREPROCESSOR, ModelFolder
from narrowcast.verify.workloads.interface import Interface
from narrowcast.verify.workloads.specs import AxisRole, InputKind, InputSpec

SPEECH = Path(__file__).with_name("speech")
SPEECH_RATE = 16_000
LONGEST_FILE, LONGEST_CALL = 600, 30  # seconds
RATES = range(1000, 384_001)
LONGEST_WINDOW = 1 << 14  # samples of a frame, and frames of a call
MP3_RATE_RATIO, MP3_BYTES_A_SECOND = 20, 40_000  # at most: 160 to 8 kbit/s, and 320 kbit/s
PCM = 32_768


class Sound(Struct, frozen=True):
    samples: Array  # mono, from -1 to 1
    rate: int

    def at(self, rate: int, origin: object = "the sound") -> Array:
        if rate == self.rate:
            return self.samples
        try:
            import soxr
        except ImportError:  # it has no build for Windows on Arm
            advice = f"save it at {rate} Hz, or install soxr"
            raise InputError(f"{origin}: needs resampling from {self.rate} Hz; {advice}") from None
        return np.asarray(soxr.resample(self.samples, self.rate, rate))


def read(path: Path) -> Sound:
    import soundfile

    blocks = [np.zeros(0, np.float32)]
    try:
        is_mp3 = soundfile.info(path).format == "MP3"
        with soundfile.SoundFile(_unbounded(path.read_bytes()) if is_mp3 else path) as file:
            rate = file.samplerate
            most = LONGEST_FILE * min(rate, RATES[-1])
            # Not `file.blocks`, which trusts the stated length and reads past the end.
            while file.tell() <= most and len(block := file.read(1 << 16, "float32", True)):
                blocks.append(block.mean(1))
    except soundfile.SoundFileError as error:
        raise InputError(f"{path}: not a sound file that can be read; save it as WAV") from error
    if not 0 < len(samples := np.concatenate(blocks)) <= most:
        raise InputError(f"{path}: a sample must hold some sound, and at most {LONGEST_FILE} s")
    return Sound(samples, rate)


def _unbounded(mp3: bytes) -> io.BytesIO:
    """Without a length header, libsndfile stops where the file's size and first bit rate suggest.

    An empty ID3 tag in front makes that estimate too long, whatever the later bit rates.
    """
    shifts = (21, 14, 7, 0)  # a tag's size has 7 bits in each byte
    while mp3.startswith(b"ID3"):
        size = sum(byte << shift for byte, shift in zip(mp3[6:10], shifts, strict=False))
        mp3 = mp3[10 + size :]
    size = min(MP3_RATE_RATIO * len(mp3), LONGEST_FILE * MP3_BYTES_A_SECOND)
    tag = b"ID3\3\0\0" + bytes(size >> shift & 127 for shift in shifts) + bytes(size)
    return io.BytesIO(tag + mp3)


def speech(number: int, rate: int = SPEECH_RATE) -> Sound:
    """Speech over a little noise; clean speech at full scale after silence; and quiet speech."""
    samples = read(SPEECH / f"{number % 2}.ogg").samples
    noise = np.random.default_rng(number).standard_normal(len(samples) + 7)
    noise = np.convolve(noise, 0.6 ** np.arange(8), "valid")  # mostly low, as in a room
    clips = (
        samples * 0.5 + noise * 0.003,
        np.pad(samples, (1600, 0)) / np.abs(samples).max(),
        np.roll(samples, len(samples) // 2) * 0.1 + noise * 0.001,
    )
    clip = clips[number % 3]
    times = np.arange(0, len(clip), SPEECH_RATE / rate)
    return Sound(np.interp(times, np.arange(len(clip)), clip).astype(np.float32), rate)


def stated_rate(folder: ModelFolder) -> int | None:
    rate = folder.number("sampling_rate", "sample_rate")
    return rate if rate in RATES else None


class Preparation:
    """How one input is made from sound. `missing` lists the settings that had to be guessed."""

    def __init__(self, interface: Interface, spec: InputSpec, rate: int = SPEECH_RATE) -> None:
        self.folder, self.profile, self.spec = interface.folder, interface.profile, spec
        stated = stated_rate(self.folder) or (rate if interface.of(InputKind.RATE) else None)
        self.rate, self.missing = stated or SPEECH_RATE, [] if stated else ["sampling_rate"]
        self.bins = None if spec.kind is InputKind.WAVEFORM else spec.axis(AxisRole.CHANNELS)
        self.bands = 0 if self.bins is None else spec.axes[self.bins].size or 0
        self.transform: Callable[[Array], Array] = self._waveform
        self.hop, self.method = 1, ""
        hop = self._setting("hop_length", "hop_size")
        if spec.kind is InputKind.SPECTRUM:
            self.transform, self.hop = self._spectrum, hop or self.bands - 1
            self.missing += [] if hop else ["hop_length"]
        elif spec.kind is InputKind.MEL:
            # Whisper has its bands before its frames, and Kaldi after. A stream has no mean yet.
            kaldi = "kaldi" if interface.streams else "kaldi-standardized"
            self.method = self.profile.mel or ("whisper" if self.bins == 1 else kaldi)
            self.transform = self._whisper if self.method == "whisper" else self._kaldi
            self.hop = hop or self.rate // 100
            unknown = "feature_extractor_type (Whisper, Speech2Text or AST)"
            self.missing = [] if self.profile.mel else [unknown]
        # The frames to which the extractor pads or cuts any sound.
        self.window = self._setting("nb_max_frames")
        if self.method == "ast":
            self.window = self._setting("max_length") or 1024

    def frames(self, samples: Array, count: int = 0) -> Array:
        """The features of the samples, which are first padded with silence or cut to `count`."""
        if count and self.transform != self._kaldi:
            samples = _fitted(samples, count * self.hop)
        features = self.transform(samples.astype(np.float64))
        return _fitted(features, count) if count else features

    def advance(self, chunk: int) -> int:
        """How far a stream moves on from one call to the next."""
        usual = chunk * SPEECH_RATE == self.profile.chunk * self.rate
        return chunk - usual * self.profile.overlap * self.rate // SPEECH_RATE

    def synthetic(self, number: int, count: int) -> Array:
        samples = speech(number, self.rate).samples
        if number:  # only the first is followed by silence
            samples = np.resize(samples, max(count * self.hop, len(samples)))
        features = self.frames(samples, count)
        if number == 2 and self.missing and not self.bands and np.abs(features).max() < 1:
            return standardized(features)  # as wav2vec 2.0 and its kin take it
        return features

    def given(self, path: Path, chunk: int | None) -> list[Array]:
        """A user's sound, as the input of one call after another. A stream has a `chunk` size."""
        if self.missing:
            lacking = self.folder.lacking(f"{PREPROCESSOR}, with {' and '.join(self.missing)},")
            raise InputError(
                f"{path}: how the model wants sound prepared is not known: {lacking}, "
                "or give arrays in a .npz file"
            )
        samples = read(path).at(self.rate, path)
        if chunk:
            features = self.frames(samples)
            starts = range(0, len(features), self.advance(chunk))
            return [self.arranged(_fitted(features[at : at + chunk], chunk)) for at in starts]
        count = self.spec.axes[self.spec.time_axis].size or self.window
        span = count * self.hop or LONGEST_CALL * self.rate
        pieces = [samples[at : at + span] for at in range(0, len(samples), span)]
        if not count:  # pieces of equal length, so that none is too short to run
            pieces = np.array_split(samples, len(pieces))
        return [self.arranged(self.frames(piece, count)) for piece in pieces]

    def arranged(self, features: Array) -> Array:
        """With the input's axes, and one row."""
        axes = self.spec.axes
        places = [self.spec.time_axis, self.bins or 0, len(axes) - 1][: features.ndim]
        features = features.reshape(features.shape + (1,) * (len(axes) - features.ndim))
        features = np.moveaxis(features, range(len(places)), places)
        sizes = zip(axes, map(int, features.shape), strict=True)
        return np.broadcast_to(features, [a.size if a.size and n == 1 else n for a, n in sizes])

    def _setting(self, *keys: str) -> int:
        return self.folder.number(*keys, most=LONGEST_WINDOW) or 0

    def _waveform(self, samples: Array) -> Array:
        if self.folder.preprocessor.get("do_normalize") is True:
            return standardized(samples)
        if self.spec.dtype.kind in "iu":
            return np.asarray(np.rint(samples * PCM).clip(-PCM, PCM - 1))
        return samples * (graph_hints.full_scale(self.spec.value) or 1)

    def _spectrum(self, samples: Array) -> Array:
        size = 2 * self.bands - 2
        window = _hann(size) ** (0.5 if "sqrt" in str(self.folder.setting("window_type")) else 1)
        spectrum = np.fft.rfft(
            _frames(np.pad(samples, size // 2, "reflect"), size, self.hop) * window
        )
        if self.spec.axes[-1].size == 2 and len(self.spec.axes) > 2:
            return np.stack([spectrum.real, spectrum.imag], -1)
        return np.abs(spectrum)

    def _whisper(self, samples: Array) -> Array:
        size = self._setting("n_fft") or 400
        frames = _frames(np.pad(samples, size // 2, "reflect"), size, self.hop)[:-1]
        # Slaney's scale is linear up to 1 kHz, which is 15 mels, and logarithmic from there.
        step = np.log(6.4) / 27
        mels = np.linspace(0, 15 + np.log(8) / step, self.bands + 2)
        edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
        bank = (
            _triangles(np.fft.rfftfreq(size, 1 / self.rate), edges) * 2 / (edges[2:] - edges[:-2])
        )
        levels = np.log10(np.maximum(np.abs(np.fft.rfft(frames * _hann(size))) ** 2 @ bank, 1e-10))
        return np.asarray(np.maximum(levels, levels.max(initial=-10) - 8) / 4 + 1)

    def _kaldi(self, samples: Array) -> Array:
        """Kaldi's filter bank, which most models but Whisper follow."""
        size, ast, plain = self.rate // 40, self.method == "ast", self.method == "kaldi"
        frames = _frames(samples * (1 if ast or plain else PCM), size, self.hop)
        frames = frames - frames.mean(1, keepdims=True)
        frames = frames - 0.97 * np.hstack([frames[:, :1], frames[:, :-1]])
        padded = 1 << (size - 1).bit_length()
        power = np.abs(np.fft.rfft(frames * np.hanning(size) ** (1 if ast else 0.85), padded)) ** 2
        mels = np.log1p(np.fft.rfftfreq(padded, 1 / self.rate) / 700)
        bank = _triangles(mels, np.linspace(np.log1p(20 / 700), mels[-1], self.bands + 2))
        levels: Array = np.log(np.maximum(power @ bank, np.finfo(np.float32).eps))
        if not ast:
            return levels if plain else standardized(levels)
        # The Audio Spectrogram Transformer pads first, and then normalises by its stated figures.
        levels = _fitted(levels, self.window)
        mean, deviation = map(self.folder.preprocessor.get, ("mean", "std"))
        if isinstance(mean, float) and isinstance(deviation, float):
            return np.asarray((levels - mean) / (2 * deviation))
        return levels


def standardized(values: Array) -> Array:
    return np.asarray((values - values.mean(0)) / np.sqrt(values.var(0) + 1e-7))


def _fitted(values: Array, count: int) -> Array:
    return np.pad(values[:count], [(0, max(count - len(values), 0))] + [(0, 0)] * (values.ndim - 1))


def _frames(samples: Array, size: int, hop: int) -> Array:
    samples = _fitted(samples, max(size, len(samples)))
    return np.lib.stride_tricks.sliding_window_view(samples, size)[::hop]


def _hann(size: int) -> Array:
    return np.hanning(size + 1)[:-1]


def _triangles(points: Array, edges: Array) -> Array:
    bands = (np.interp(points, edges[k : k + 3], (0, 1, 0)) for k in range(len(edges) - 2))
    return np.stack(list(bands), 1)
