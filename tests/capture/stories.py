"""Records in a form that tests can compare."""

from flyology_scapy.capture.events import decode_event


def story(records):
    """(image, sender, frame or event), with the images numbered from 1 as they appear."""
    images = {}
    return [
        (
            images.setdefault(r.channel, len(images) + 1),
            r.sender,
            decode_event(r.data) if r.is_event else r.data,
        )
        for r in records
    ]


def by_image(rows):
    images = {}
    for image, sender, item in rows:
        images.setdefault(image, []).append((sender, item))
    return images
