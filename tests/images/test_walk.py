import gzip
import os

import pytest
from PIL import Image

import brgpu
from brgpu.images.walk import File, find_images, is_video, stat_file, walk, walk_files


def make(root, *names, content=b"\xff\xd8\xff"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def found(*roots, base, **options):
    return [
        os.path.relpath(f.path, base) + ("" if isinstance(f, File) else f": {f.reason}")
        for f in walk(roots, **options)
    ]


def test_only_media_are_found(tmp_path):
    make(
        tmp_path,
        "b.JPG",
        "a/no extension",
        "c.dat",
        "._b.jpg",
        ".hidden/d.jpg",
        "@eaDir/e.jpg",
        "f.mp4",
    )
    make(tmp_path, "notes.txt", "b.xmp", "Thumbs.db", content=b"text")
    os.mkfifo(tmp_path / "pipe.jpg")
    assert found(tmp_path, base=tmp_path) == ["a/no extension", "b.JPG", "c.dat"]
    assert found(tmp_path, base=tmp_path, video=True)[-1] == "f.mp4"


def test_links_are_followed_and_each_real_file_comes_once(tmp_path):
    make(tmp_path, "root/z.jpg", "outside/o.jpg")
    root = tmp_path / "root"
    for name, target in {
        "a.jpg": "z.jpg",
        "loop": ".",
        "more": "../outside",
        "o.jpg": "../outside/o.jpg",
        "x.jpg": "gone",
    }.items():
        (root / name).symlink_to(target)
    assert found(root, root, root / "z.jpg", base=root) == [
        "z.jpg",
        "more/o.jpg",
        "x.jpg: dead link",
    ]
    assert found(root / "z.jpg", root, base=root)[:2] == ["z.jpg", "more/o.jpg"]


def test_a_missing_or_empty_folder_is_named(tmp_path):
    make(tmp_path, "full/a.jpg", "empty/notes.txt")
    for name in ("gone", "empty"):
        with pytest.raises(brgpu.BrgpuError, match=name):
            find_images([tmp_path / "full", tmp_path / name])


def test_files_of_equal_size_and_time_that_swap_names_are_noticed(tmp_path):
    make(tmp_path, "a.jpg", "b.dat")
    for path in tmp_path.iterdir():
        os.utime(path, ns=(0, -5))
    before = list(walk([tmp_path]))
    assert before == list(walk([tmp_path])) == [stat_file(file.path) for file in before]
    for old, new in (("a.jpg", "c"), ("b.dat", "a.jpg"), ("c", "b.dat")):
        (tmp_path / old).rename(tmp_path / new)
    for old, new in zip(before, walk([tmp_path]), strict=True):
        assert old[:3] == new[:3]
        assert old.node != new.node
        assert 0 <= new.node < 2**63
    with pytest.raises(FileNotFoundError):
        stat_file(str(tmp_path / "gone.jpg"))


COPIES = """
    #snapshot/GMT+01-2024.01.01 #recycle #Recycle @eaDir @sharesnap @Recycle @Recently-Snapshot
    @__thumb @Transcode ~snapshot .snapshot .zfs/snapshot .recycle .wdmc Nas_Prog trashbox
    @GMT-2024.01.31-12.00.00 $RECYCLE.BIN $Recycle.Bin RECYCLER __MACOSX .Trash-1000
    Backups.backupdb me/files_trashbin appdata_oc1/preview PRIVATE/M4ROOT/THMBNL
    A.photoslibrary/resources/derivatives A.photoslibrary/scopes/syndication/resources
    A.photolibrary/Thumbnails A.aplibrary/Previews A.lrdata A.lrlibrary/12ab/previews
    CaptureOne/Cache A.cocatalog/Cache
""".split()
COPIES += ["System Volume Information", "Network Trash Folder", "A.fcpbundle/B/Render Files"]


@pytest.mark.parametrize("folder", COPIES)
def test_snapshots_bins_and_previews_are_read_only_when_named(tmp_path, folder):
    make(tmp_path, "a.jpg", f"{folder}/day/a.jpg")
    assert found(tmp_path, base=tmp_path) == ["a.jpg"]
    assert found(tmp_path, tmp_path / folder, base=tmp_path) == ["a.jpg", f"{folder}/day/a.jpg"]


def test_folders_that_only_sound_like_copies_are_read(tmp_path):
    folders = """#1 @home A.photoslibrary/originals/0 A.photolibrary/Masters Cache Recycled TrashBox
        previews recycle resources snapshot thumbnails thumbs""".split()
    make(tmp_path, *(f"{folder}/a.jpg" for folder in folders))
    assert found(tmp_path, base=tmp_path) == sorted(f"{folder}/a.jpg" for folder in folders)
    (tmp_path / "thumbs/.immich").touch()
    assert "thumbs/a.jpg" not in found(tmp_path, base=tmp_path)


@pytest.mark.parametrize("name", ["trashbox", "Recycle Bin", "RECYCLED", "Temporary Items"])
def test_a_plain_name_is_a_bin_only_at_the_top_of_a_share(tmp_path, monkeypatch, caplog, name):
    make(tmp_path, f"{name}/a.jpg", f"waste/{name}/a.jpg", "Lost+Found/a.jpg")
    assert found(tmp_path, base=tmp_path) == ["Lost+Found/a.jpg", f"waste/{name}/a.jpg"]
    assert len(walk_files(tmp_path)) == 3
    assert str(tmp_path / name) in caplog.text
    monkeypatch.setattr(os.path, "ismount", lambda path: path.endswith("waste"))
    assert found(tmp_path, base=tmp_path) == ["Lost+Found/a.jpg"]


def test_the_backup_that_exiftool_leaves_is_no_second_photo(tmp_path):
    make(tmp_path, "a.jpg", "a.jpg_original", "lone.jpg_original", "a", "a_original")
    assert found(tmp_path, base=tmp_path) == ["a", "a.jpg", "a_original", "lone.jpg_original"]


def test_links_to_snapshots_and_named_folders_of_them(tmp_path):
    make(tmp_path, "share/a.jpg", "store/a.jpg", "share/#snapshot/@GMT-2024.01.31-12.00.00/a.jpg")
    share = tmp_path / "share"
    (share / "@Recently-Snapshot").symlink_to("../store")
    (share / "old").symlink_to("#snapshot")
    assert found(share, base=share) == ["a.jpg"]
    assert found(share / "@Recently-Snapshot", base=share) == ["@Recently-Snapshot/a.jpg"]
    assert len(found(share / "#snapshot", base=share)) == 1


def test_an_ignored_folder_is_read_when_named_after_its_parent(tmp_path):
    make(tmp_path, "a.jpg", "out/b.jpg", "out/.brgpu-ignore")
    assert found(tmp_path, base=tmp_path) == ["a.jpg"]
    assert found(tmp_path, tmp_path / "out", base=tmp_path) == ["a.jpg", "out/b.jpg"]


def test_what_is_only_named_like_a_video_is_not_listed(tmp_path):
    code = "export const G = 1;\n" * 99
    others = {
        "app.ts": code.encode(),
        "wide.ts": code.encode("utf-16"),
        "letters.ts": b"G" * 2000,
        "module.mts": code.encode(),
        "empty.ts": b"",
        "go.mod": b"module example\n",
        "fortran.mod": gzip.compress(code.encode()),
        "linux.mod": b"\x7fELF" + bytes(999),
        "log.264": b"started\n",
        "list.m3u8": b"#EXTM3U\na.ts\n",
        "song.m4a": b"\0\0\0\x20ftypmp42" + bytes(99),
        "song": b"\0\0\0\x20ftypM4A " + bytes(99),
        "song.ogg": b"OggS" + bytes(24) + b"\x01vorbis",
        "LICENSE": b"The free licence",
    }
    for name, content in others.items():
        make(tmp_path, name, content=content)
    make(tmp_path, "damaged.mts", content=bytes(2000))
    assert found(tmp_path, base=tmp_path, video=True) == ["damaged.mts"]
    assert not any(is_video(str(tmp_path / name)) for name in others)


def test_content_outweighs_the_name(tmp_path):
    make(tmp_path, "photo.mp4")
    make(tmp_path, "live.jpg", content=b"\0\0\0\x14ftypqt  ")
    os.mkfifo(tmp_path / "pipe")
    names = ["photo.mp4", "live.jpg", "pipe", "gone.mp4"]
    assert [is_video(str(tmp_path / name)) for name in names] == [False, True, False, True]


@pytest.mark.parametrize("name", ["a.bmp", "a.ppm", "a.tga"])
def test_a_bitmap_whose_rows_look_like_packets_is_no_video(tmp_path, name):
    image = Image.new("RGB", (64, 48))  # 192 bytes a row
    image.paste((0, ord("G"), 0), (5, 0, 6, 48))
    image.save(tmp_path / name)
    assert not is_video(str(tmp_path / name))
