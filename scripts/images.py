"""Builds the images with buildah on a bare Debian tree, so that they can borrow nothing from this machine.

It needs root, debootstrap and buildah, but no container engine and no registry.
"""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

CHECKOUT = Path(__file__).parent.parent
NOT_ROOT = "65532:65532"
_BASE = "localhost/base"
_SUITE = "bookworm"  # that of the Dockerfiles' default base
_AUTHORITIES = Path("/usr/local/share/ca-certificates")
_APT_SETTINGS = ("Acquire::Check-Date", "Acquire::Check-Valid-Until", "Acquire::http::Proxy")


class Images:
    """A store of images and their layers, all within one folder."""

    def __init__(self, folder: Path) -> None:
        if missing := [program for program in ("debootstrap", "buildah") if not shutil.which(program)]:
            raise SystemExit(f"To build the images, install {' and '.join(missing)}, and run as root.")
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._buildah = ["buildah", f"--root={folder}/storage", f"--runroot={folder}/run"]
        if _BASE not in self._ask("images", "--format={{.Name}}").split():
            self._make_base()

    def build(self, dockerfile: str, **arguments: str) -> str:
        """The name of the image that `docker/DOCKERFILE.Dockerfile` gives with these build arguments."""
        image = f"localhost/{dockerfile}"
        flags = [f"--build-arg={name}={value}" for name, value in ({"BASE": _BASE} | arguments).items()]
        file = f"--file={CHECKOUT}/docker/{dockerfile}.Dockerfile"
        command = ["build", "--isolation=chroot", "--pull-never", "--layers", file, f"--tag={image}", *flags]
        subprocess.run([*self._buildah, *command, CHECKOUT], check=True)
        return image

    @contextmanager
    def container(self, image: str) -> Iterator[str]:
        name = self._ask("from", "--pull-never", image)
        try:
            yield name
        finally:
            self._ask("rm", name)

    def commit(self, container: str, image: str) -> None:
        self._ask("commit", "--quiet", container, image)

    def runner(
        self, container: str, *folders: Path, user: str | None = None, environment: Mapping[str, str] | None = None
    ) -> list[str]:
        """The words that run a command in the container, where the `folders` have the paths that they have here."""
        flags = [f"--volume={folder}:{folder}" for folder in folders]
        flags += [f"--env={name}={value}" for name, value in (environment or {}).items()]
        flags += [f"--user={user}"] if user else []
        return [*self._buildah, "run", "--isolation=chroot", *flags, container, "--"]

    def _make_base(self) -> None:
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch, self.container("scratch") as container:
            tree = Path(scratch, "tree")
            subprocess.run(["debootstrap", "--variant=minbase", _SUITE, tree], check=True)
            # Two things that Debian's own images have: no downloaded packages, and no waiting for the disk.
            subprocess.run(["chroot", tree, "apt-get", "clean"], check=True)
            (tree / "etc/dpkg/dpkg.cfg.d/unsafe-io").write_text("force-unsafe-io\n")
            # The build must reach its packages in the way that this machine does.
            settings = subprocess.check_output(["apt-config", "dump", *_APT_SETTINGS], text=True)
            (tree / "etc/apt/apt.conf.d/50network").write_text(settings)
            shutil.copytree(_AUTHORITIES, tree / _AUTHORITIES.relative_to("/"))
            self._ask("add", "--quiet", container, str(tree), "/")
            path = "--env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
            self._ask("config", path, "--env=SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt", container)
            self.commit(container, _BASE)

    def _ask(self, *arguments: str) -> str:
        return subprocess.check_output([*self._buildah, *arguments], text=True).strip()
