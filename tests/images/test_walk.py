import os

import pytest

import brgpu
from brgpu.images.walk import File, find_images, stat_file, walk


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
