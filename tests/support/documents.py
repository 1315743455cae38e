"""Small PDFs and TIFFs whose pages each have a black rectangle at a known place."""

import io

import PIL.Image
import PIL.ImageDraw


def pdf(*pages, trailer=""):
    """Each page is its dictionary's entries. The rectangle is 40 x 20 points, at (10, 30) from the bottom left."""
    drawing = "10 30 40 20 re f"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Count {len(pages)} /Kids [{' '.join(f'{4 + n} 0 R' for n in range(len(pages)))}] >>",
        f"<< /Length {len(drawing)} >>\nstream\n{drawing}\nendstream",
        *(f"<< /Type /Page /Parent 2 0 R /Contents 3 0 R {page} >>" for page in pages),
    ]
    text, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, start=1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    ending = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(text)}\n%%EOF\n"
    return (text + table + ending).encode()


def scan(boxes, kind="TIFF", size=(300, 200), **options):
    """A page for each box, as a TIFF or as a PDF of pictures. A box that is None leaves its page white."""
    pages = [PIL.Image.new("L", size, 255) for _ in boxes]
    for page, box in zip(pages, boxes, strict=True):
        if box:
            PIL.ImageDraw.Draw(page).rectangle(box, fill=0)
    file = io.BytesIO()
    pages[0].save(file, kind, save_all=True, append_images=pages[1:], **options)
    return file.getvalue()
