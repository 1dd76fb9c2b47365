"""DALI on the CPU. Its decoder takes the crop, and decodes only that region."""

from nvidia.dali import fn, pipeline_def, types
from rows import CROP
from workloads import BATCH


@pipeline_def(batch_size=BATCH, device_id=None, seed=0)
def crops(root):
    jpegs, labels = fn.readers.file(file_root=root, shuffle_after_epoch=True)
    images = fn.decoders.image_random_crop(jpegs, device="cpu", output_type=types.RGB)
    images = fn.resize(images, size=(CROP, CROP), interp_type=types.INTERP_LINEAR, antialias=True)
    return fn.flip(images, horizontal=fn.random.coin_flip()), labels


def batches(row, root, setting):
    pipeline = crops(root, num_threads=int(setting))
    for _ in range(row.count // BATCH):
        images, labels = pipeline.run()
        yield images.as_array(), labels.as_array()
