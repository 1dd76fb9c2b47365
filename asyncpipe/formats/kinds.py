"""The kind of data that each file extension stands for. A kind is the name of its decoder."""

_EXTENSIONS = {
    "image": "jpg jpeg jfif png ppm pgm pbm bmp gif tif tiff webp avif image img",
    "audio": "wav flac ogg opus mp3 aif aiff audio",
    "text": "txt text transcript",
    "cls": "cls cls2",
    "json": "json jsn",
    "npy": "npy",
    "npz": "npz",
}
KINDS = {extension: kind for kind, names in _EXTENSIONS.items() for extension in names.split()}
IMAGES = set(_EXTENSIONS["image"].split()) - {"image", "img"}  # Those two name fields, not files.
