"""The kind of data that an extension stands for, which names its decoder, and the extension that
some content stands for."""

import re

_EXTENSIONS = {
    "image": "jpg jpeg jfif png ppm pgm pbm bmp gif tif tiff webp avif image img",
    "audio": "wav flac ogg opus mp3 aif aiff m4a aac audio",
    "video": "mp4 m4v mov mkv webm avi flv mpg mpeg m2ts mts 3gp video",
    "text": "txt text transcript",
    "cls": "cls cls2",
    "json": "json jsn",
    "npy": "npy",
    "npz": "npz",
}
KINDS = {extension: kind for kind, names in _EXTENSIONS.items() for extension in names.split()}
IMAGES = set(_EXTENSIONS["image"].split()) - {"image", "img"}  # Those two name fields, not files.
_BY_CONTENT = {
    extension: re.compile(magic, re.S)
    for extension, magic in {
        "jpg": rb"\xff\xd8\xff",
        "png": rb"\x89PNG",
        "gif": rb"GIF8",
        "bmp": rb"BM",
        "tif": rb"II[*+]\0|MM\0[*+]",
        "webp": rb"RIFF....WEBP",
        "avif": rb"....ftypavif",
        "m4a": rb"....ftypM4[AB] ",
        "mp4": rb"\0...ftyp(?!avis|he[iv]|m[is]f1)",
        "mkv": rb"\x1aE\xdf\xa3",
        "avi": rb"RIFF....AVI ",
        "video": rb"FLV\x01|\0\0\x01\xba",
        "aac": rb"\xff[\xf0\xf1\xf8\xf9]",
        "wav": rb"(RIFF|RIFX|RF64|BW64)....WAVE",
        "flac": rb"fLaC",
        "ogg": rb"OggS",
        "mp3": rb"ID3|\xff[\xe2-\xfb]",
        "aif": rb"FORM....AIF",
        "audio": rb"riff\x2e\x91|caff\0\x01|\.snd\0|NIST_1A|\xff[\xfc\xfd]",
        "image": rb"P[1-6]\s+[\d#]|\0\0\0\x0cjP  |\xff\x4f\xff\x51|8BPS\0",
        "npy": rb"\x93NUMPY",
    }.items()
}


def extension_of(data: bytes | bytearray | memoryview) -> str | None:
    return next((name for name, magic in _BY_CONTENT.items() if magic.match(data)), None)
