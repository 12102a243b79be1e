#!/bin/sh
# stand_in_base.sh NAME: makes a base image for deploy/Dockerfile where no registry is reachable. Needs root,
# debootstrap and buildah. Like python:slim, it is a minimal Debian with `python` and a `pip` that may install.
set -eu
container=$(buildah from scratch)
trap 'buildah rm "$container"' EXIT
root=$(buildah mount "$container")
debootstrap --variant=minbase --include=python3-venv,ca-certificates bookworm "$root"
rm "$root"/var/cache/apt/archives/*.deb
chroot "$root" python3 -m venv /usr/local
# It trusts the same certificates as this machine, and reads package lists by the same rules.
cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/"
apt-config dump Acquire >"$root/etc/apt/apt.conf.d/99host"
buildah config --env PIP_CERT=/etc/ssl/certs/ca-certificates.crt \
    --env PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
buildah commit "$container" "$1"
