"""HDF5 files as other projects write them, with h5py."""

import h5py
import numpy as np

SLIDES = {"TCGA-01.A": 70, "TCGA-2": 33, "TCGA-10": 5, "normal_3": 150, "tumor_1": 64, "tumor_4": 97}
WIDTH = 16


def values(shape, dtype="float32", seed=0):
    return (np.random.default_rng(seed).random(shape) * 100).astype(dtype)


def write(path, arrays, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options)
    return path


def append_in_turns(path, arrays, chunk_rows, step):
    """As the pathology tools do: each batch grows every dataset, so their chunks alternate in the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for start in range(0, max(map(len, arrays.values())), step):
        with h5py.File(path, "a") as file:
            for name, array in arrays.items():
                rest = array.shape[1:]
                if not start:
                    file.create_dataset(
                        name, (0, *rest), array.dtype, maxshape=(None, *rest), chunks=(chunk_rows, *rest)
                    )
                file[name].resize(min(start + step, len(array)), axis=0)
                file[name][start:] = array[start : start + step]
    return path


def bag(slide, patches=None):
    """A patch's first two features are its coordinates, which are the slide's number and its own."""
    count = patches or SLIDES[slide]
    number = list(SLIDES).index(slide)
    coords = np.stack([np.full(count, number), np.arange(count)], axis=1).astype(np.int32)
    features = values((count, WIDTH), seed=number)
    features[:, :2] = coords
    return {"features": features, "coords": coords}


def trident(folder):
    """Chunks of one row, and a slide with no tissue."""
    features = folder / "20x_256px_0px_overlap" / "features_uni_v2"
    for slide in SLIDES:
        append_in_turns(features / f"{slide}.h5", bag(slide), chunk_rows=1, step=32)
    write(features / "blank.h5", {"features": np.array([]), "coords": np.array([])})
    _write_labels(folder, [*SLIDES, "blank"])
    return features


def clam(folder):
    """Chunks of 32 rows."""
    for slide in SLIDES:
        append_in_turns(folder / "h5_files" / f"{slide}.h5", bag(slide), chunk_rows=32, step=32)
    _write_labels(folder, SLIDES)
    return folder / "h5_files"


def _write_labels(folder, slides):
    lines = [f"case_{n // 2},{slide},{('normal', 'tumor')[n % 2]}_tissue\n" for n, slide in enumerate(slides)]
    (folder / "labels.csv").write_text("case_id,slide_id,label\n" + "".join(reversed(lines)))


def episode(number):
    steps = 3 + number % 4
    return {
        "actions": values((steps, 7), "float64", number),
        "obs/image": values((steps, 4, 4, 3), "uint8", number),
        "obs/joints": values((steps, 5), seed=number),
    }


def robomimic(path, count=12):
    with h5py.File(path, "w") as file:
        for number in range(count):
            group = file.create_group(f"data/demo_{number}")
            group.attrs.update(num_samples=3 + number % 4, task=f"lift {number}")
            for name, array in episode(number).items():
                group.create_dataset(name, data=array, compression="gzip" if "image" in name else None)
        file["mask/train"] = np.array(["demo_0", "demo_1"], "S")
    return path
