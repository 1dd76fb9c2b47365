"""The kind of data that each file extension stands for. A kind is the name of its decoder."""

IMAGES = {
    "jpg",
    "jpeg",
    "jfif",
    "png",
    "ppm",
    "pgm",
    "pbm",
    "bmp",
    "gif",
    "tif",
    "tiff",
    "webp",
    "avif",
}
KINDS = {
    **dict.fromkeys([*IMAGES, "image", "img"], "image"),
    **dict.fromkeys(["wav", "flac", "ogg", "opus", "mp3", "aif", "aiff", "audio"], "audio"),
    **dict.fromkeys(["txt", "text", "transcript"], "text"),
    **dict.fromkeys(["cls", "cls2"], "cls"),
    **dict.fromkeys(["json", "jsn"], "json"),
    "npy": "npy",
    "npz": "npz",
}
