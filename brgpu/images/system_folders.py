"""The folders in which systems and programs keep copies: snapshots, bins and previews."""

import os
import re

_PATTERNS = (
    # Synology, Asustor, TerraMaster and Ugreen
    r"@eaDir|#recycle|#snapshot|@sharesnap|@sharebin|@tmp|@synologydrive|@thumbnail",
    # QNAP
    r"@Recycle|@Recently-Snapshot|@__thumb|@Transcode",
    # NetApp, and Samba's shadow copies unless the folder of snapshots was asked for
    r"~snapshots?|@snapshots?|(?<!snapshot/)(?<!snapshots/)@GMT-[\d.-]+",
    # WD and Nextcloud
    r"Nas_Prog|_WDPROT|files_trashbin|files_versions",
    r"appdata_\w+/preview",
    # Windows, macOS and Linux. Case counts where a person might choose the same word.
    r"\$RECYCLE\.BIN|System Volume Information",
    r"__MACOSX|Network Trash Folder|Backups\.backupdb|(?-i:lost\+found)",
    # Apple's Photos, iPhoto and Aperture
    r"(?:[^/]+\.(?:photos|photo|migratedphoto|ap)library|iPhoto Library)/(?:scopes/[^/]+/)?"
    r"(?:resources|private|internal|external|database|thumbnails|previews)",
    r"(?:[^/]+\.photolibrary|iPhoto Library)/data(?:\.noindex)?|iPod Photo Cache",
    # Lightroom, Premiere, Capture One, Final Cut and iMovie
    r"[^/]+\.(?:lrdata|lrcat-data)|[^/]+\.lrlibrary/[^/]+/(?:previews|proxies)",
    r"Adobe Premiere Pro (?:Video Previews|Preview Files)",
    r"(?:CaptureOne|[^/]+\.cocatalog)/Cache",
    r"[^/]+\.(?:fcpbundle|imovielibrary)/[^/]+/(?:Render Files|Transcoded Media)",
    # PhotoPrism, Shotwell, and the thumbnails that camcorders keep of their clips
    r"storage/cache/thumbnails|shotwell/thumbs|THMBNL|AVCHDTN",
)
_SYSTEM_FOLDER = re.compile(rf"/(?:{'|'.join(_PATTERNS)})\Z", re.IGNORECASE)
_IMMICH_PREVIEWS = ("thumbs", "encoded-video")
#: The bins of Buffalo, Netgear, Zyxel, old Windows and old macOS. People use these names too, so
#: they count only at the top of a share or a drive.
PLAINLY_NAMED_BINS = frozenset(
    {"trashbox", "Recycle Bin", "recycle-bin", "RECYCLER", "RECYCLED", "Temporary Items"}
)


def is_system_folder(path: str) -> bool:
    """Whether the folder at an absolute path holds only snapshots, deleted files or previews."""
    if os.path.basename(path) in _IMMICH_PREVIEWS:
        return os.path.exists(os.path.join(path, ".immich"))
    last_names = path.split(os.sep)[-4:]  # no pattern is longer
    return bool(_SYSTEM_FOLDER.search("/" + "/".join(last_names)))
