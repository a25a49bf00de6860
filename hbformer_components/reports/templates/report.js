// After the first few cards, images are inserted only near the viewport, so that a large report opens quickly.
const EAGER_CARD_COUNT = 20;

function activateCard(card) {
  for (const template of card.querySelectorAll("template")) template.replaceWith(template.content);
  const frames = [...card.querySelectorAll(".screen .stack")];
  const slider = card.querySelector("input[type=range]");

  function showSlice() {
    frames.forEach((frame, index) => (frame.hidden = index !== slider.valueAsNumber));
    card.querySelector("output").value = frames[slider.valueAsNumber].dataset.slice;
  }

  slider.addEventListener("input", showSlice);
  for (const button of card.querySelectorAll(".close-ups button")) {
    button.addEventListener("click", () => {
      slider.value = frames.findIndex((frame) => frame.dataset.slice === button.dataset.slice);
      showSlice();
    });
  }
  showSlice();
}

const observer = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      observer.unobserve(target);
      activateCard(target);
    }
  },
  { rootMargin: "1500px" },
);
const cards = [...document.querySelectorAll(".scan:has(.viewer)")];
cards.slice(0, EAGER_CARD_COUNT).forEach(activateCard);
cards.slice(EAGER_CARD_COUNT).forEach((card) => observer.observe(card));
