// Gradio would refuse a file that is too large too, but in a message that takes the file's name for HTML.
for (const kind of ["change", "drop"]) {
  document.addEventListener(kind, (event) => {
    const files = (event.dataTransfer ?? event.target).files, note = document.getElementById("refusal");
    if (!files || !note) return;
    const most = window.gradio_config.max_file_size, heavy = [...files].find((file) => file.size > most);
    note.textContent = heavy ? `${heavy.name} is larger than ${most / 1e6} MB. Shrink or trim it.` : "";
    if (heavy) {
      event.preventDefault();
      event.stopImmediatePropagation();
      if (kind === "change") event.target.value = "";
    }
  }, true);
}
