"""`ckptfs install-units`, and the command behind the mount helper that it installs."""

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import click

from ckptfs.cli.commands import mount as mounting
from ckptfs.cli.output.tables import print_lines
from ckptfs.errors import UsageError

_SHIPPED = Path(__file__).parents[2] / "systemd"
_PLACEHOLDER = "/usr/bin/env ckptfs"
_ENVIRONMENT = {"credentials": "AWS_SHARED_CREDENTIALS_FILE", "profile": "AWS_PROFILE", "region": "AWS_REGION"}
# mount(8) acts on these itself, or they change nothing here: there is no atime, and a store's files are never trusted
# as devices or set-user-ID programs.
_PASSED_OVER = re.compile(
    r"(no)?(auto|users?|owner|group|dev|suid|(dir|rel|strict)?atime|lazytime|mand|iversion)"
    r"|defaults|nofail|_netdev|silent|loud|symfollow|default_permissions|[xX]-.*|comment|u?helper"
)
_OPPOSITES = {"rw": "ro", "exec": "noexec", "async": "sync"}
_FOR_THE_KERNEL = re.compile(r"noexec|(fs|def|root)?context")
_OPTION = re.compile(r'(?:[^,"]|"[^"]*"?)+')  # an SELinux context may have commas, in quotes


@click.command("install-units")
@click.option("--user", is_flag=True, help="For your own systemd, not the system's.")
@click.option("--root", metavar="DIR", default="/", help="Install below this directory, as for an image.")
def install_units(user: bool, root: str) -> None:
    """Install the systemd units and the helper for fstab."""
    import platformdirs

    command = _own_path()
    units = os.path.join(platformdirs.user_config_dir(), "systemd/user") if user else "/etc/systemd/system"
    files = dict.fromkeys(sorted((_SHIPPED / ("user" if user else "system")).iterdir()), units)
    if not user:
        files[_SHIPPED / "mount.ckptfs"] = "/sbin"
    for shipped, folder in files.items():
        is_unit = shipped.suffix == ".service"
        target = Path(root, folder.lstrip("/"), shipped.name)
        target.parent.mkdir(parents=True, exist_ok=True)
        quoted = f"'{command.replace('%', '%%') if is_unit else command}'"
        target.write_text(shipped.read_text().replace(_PLACEHOLDER, quoted))
        target.chmod(0o644 if is_unit else 0o755)
        print_lines([f"Wrote {target}"])
    settings = platformdirs.user_config_dir("ckptfs") if user else "/etc/ckptfs"
    Path(root, settings.lstrip("/")).mkdir(mode=0o700, parents=True, exist_ok=True)
    systemctl = "systemctl --user" if user else "systemctl"
    print_lines(
        [
            f"Put the settings in {settings}/mount-NAME.env or sync-NAME.env, as each unit's first lines show. Then:",
            f"  {systemctl} daemon-reload",
            f"  {systemctl} enable --now ckptfs-mount@NAME    # or ckptfs-sync@NAME",
        ]
    )


def _own_path() -> str:
    """Return the absolute path of this command, since a service's PATH has no virtual environment."""
    found = shutil.which("ckptfs", path=os.pathsep.join([os.path.dirname(sys.argv[0]), sysconfig.get_path("scripts")]))
    if not found:
        raise UsageError("cannot find the ckptfs command that the units should run: install ckptfs with pip or pipx")
    if not found.isprintable() or re.search(r"""['"\\$]""", found):
        raise UsageError(f"systemd cannot run {found}: install ckptfs under a path with no quotes, \\ or $")
    return os.path.abspath(found)


@click.command("mount-helper", hidden=True)
@click.argument("store")
@click.argument("mountpoint")
@click.option("-o", "listed", multiple=True)
@click.option("-t", expose_value=False)
@click.option("-s", "sloppy", is_flag=True)
@click.option("-f", "fake", is_flag=True)
@click.option("-n", "-v", is_flag=True, expose_value=False)
def mount_helper(store: str, mountpoint: str, listed: tuple[str, ...], sloppy: bool, fake: bool) -> None:
    """`ckptfs mount`, called as mount(8) calls a helper."""
    known = {name for parameter in mounting.mount.params for name in parameter.opts} - {"--foreground"}
    options: dict[str, str] = {}
    for option in _OPTION.findall(",".join(listed)):
        name, equals, value = option.partition("=")
        if name in _OPPOSITES:
            options.pop(_OPPOSITES[name], None)
        else:
            options[name] = equals + value
    if "remount" in options:
        raise UsageError("a ckptfs mount cannot be changed while it runs: unmount it, and mount it again")
    # The kernel's own `sync` would follow each write with an fsync, which publishes a half-written checkpoint.
    is_synchronous = not options.keys().isdisjoint({"sync", "dirsync"})
    arguments = []
    for name, value in options.items():
        flag = "--read-only" if name == "ro" else f"--{name.replace('_', '-')}"
        if name in ("sync", "dirsync") or (is_synchronous and flag == "--write-back"):
            continue
        if name in _ENVIRONMENT:
            os.environ[_ENVIRONMENT[name]] = value[1:]
        elif _FOR_THE_KERNEL.fullmatch(name):
            arguments.append(f"--kernel-option={name}" + value.replace(",", r"\,"))
        elif flag in known:
            arguments.append(flag + value)
        elif not (sloppy or _PASSED_OVER.fullmatch(name)):
            raise UsageError(f"{name!r} is not a mount option: they are those of `ckptfs mount`, with _ for -")
    with mounting.mount.make_context("ckptfs mount", [*arguments, "--", store, mountpoint]) as inner:
        if not fake:
            mounting.mount.invoke(inner)
