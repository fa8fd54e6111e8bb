import pytest
import torch

from repulsive.serialization import container

TENSORS = {
    "transposed": torch.arange(6.0).view(2, 3).T,
    "brain float": torch.tensor(1.5, dtype=torch.bfloat16),
    "empty": torch.zeros(0, 2),
    "flags": torch.tensor([True, False]),
}


@pytest.fixture
def path(tmp_path):
    container.write(tmp_path / "file", "Thing", 2, {"âge": [1, None]}, TENSORS)
    return tmp_path / "file"


def test_what_was_written_is_read(path):
    version, description, tensors = container.read(path, "Thing", 3)
    assert (version, description) == (2, {"âge": [1, None]})
    torch.testing.assert_close(tensors, TENSORS, rtol=0, atol=0)


def test_no_changed_byte_goes_unnoticed(path):
    content = path.read_bytes()
    for index in range(len(content)):
        path.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        with pytest.raises(ValueError, match=r"damaged|truncated|not a saved|Upgrade"):
            container.read(path, "Thing", 2)


@pytest.mark.parametrize("change", [(b'"F32"', b'"I32"'), (b"[3,2]", b"[2,3]")])
def test_the_checksum_covers_types_and_shapes(path, change):
    path.write_bytes(path.read_bytes().replace(*change))
    with pytest.raises(ValueError, match="damaged"):
        container.read(path, "Thing", 2)


def test_another_kind_is_named(path):
    with pytest.raises(ValueError, match=r"not a saved Other.*repulsive\.Thing"):
        container.read(path, "Other", 2)


def test_a_private_file_stays_private(path):
    path.chmod(0o600)
    container.write(path, "Thing", 2, {}, {})
    assert path.stat().st_mode & 0o777 == 0o600
