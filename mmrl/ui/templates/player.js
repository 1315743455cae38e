// Plays two episodes side by side. One that has ended stays on its last picture.
customElements.define("mmrl-player", class extends HTMLElement {
  // Gradio may patch a new result into the old element, so a new serial number is what announces one.
  static observedAttributes = ["data-serial"];

  constructor() {
    super();
    this.addEventListener("input", () => this.stopAt(this.place));
    this.addEventListener("click", ({ target: { dataset } }) => {
      if (dataset.by) this.stopAt(this.place + Number(dataset.by));
      else if (dataset.place) this.stopAt(Number(dataset.place));
      else if ("plays" in dataset) this.timer ? this.stopAt(this.place) : this.play(this.place % this.length + 1);
    });
  }

  get slider() { return this.querySelector("input"); }
  get place() { return Number(this.slider.value); }
  get length() { return Number(this.slider.max); }

  attributeChangedCallback() {
    this.stop();
    queueMicrotask(() => this.isConnected && this.slider && this.play(1));
  }

  disconnectedCallback() { this.stop(); }

  play(from) {
    this.stop();
    if (from < this.length) this.timer = setTimeout(() => this.play(from + 1), Math.min(700, 20000 / this.length));
    this.show(from);
  }

  stop() { this.timer = clearTimeout(this.timer); }

  stopAt(place) {
    this.stop();
    this.show(place);
  }

  show(place) {
    this.slider.value = place;  // which keeps it in range
    this.querySelector("output").textContent = `${this.place} of ${this.length}`;
    this.querySelector("[data-plays]").textContent = this.timer ? "Pause" : "Play";
    for (const stage of this.querySelectorAll(".stage")) {
      const moments = stage.querySelectorAll(".moment"), list = stage.querySelector("ol");
      const now = Math.min(this.place, moments.length) - 1;
      for (const own of [moments, list.children]) [...own].forEach((item, at) => item.classList.toggle("now", at === now));
      if (list.children[now]) list.scrollTop = list.children[now].offsetTop - list.clientHeight / 2;
    }
  }
});
